"""Choosing how each call is carried out at capacity: for real, by shape, or as a filter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from d2flops.recording.capacity.filters import FILTERS
from d2flops.recording.capacity.guesses import Guesses, Variation
from d2flops.recording.capacity.placeholders import is_plain
from d2flops.recording.capacity.shapes import ShapeInference
from d2flops.recording.capacity.stubs import OUTPUT_SHAPES
from d2flops.recording.capacity.unknowns import Unknowns
from d2flops.recording.marks import Mark, Marks
from d2flops.recording.measured import Handler, Measured
from d2flops.runtime import private
from d2flops.runtime.operators import Operator, is_nms

# A real tensor of more elements, such as a dense attention mask, is not worth its memory.
_LARGEST_REAL = 1 << 27


class Capacity(Measured):
    """Carries out the operators of one run, with no arithmetic on the pixels."""

    def __init__(self, marks: Marks, shapes: ShapeInference, variation: Variation) -> None:
        super().__init__(marks)
        self.guesses = Guesses(self.ledger, variation)
        self._unknowns = Unknowns(self.marks, self.decisions, self.guesses, shapes)

    def handlers(self) -> dict[Any, Handler]:
        pointers = dict.fromkeys((Tensor.data_ptr, Tensor.__dlpack__), self._lose)
        return super().handlers() | pointers | {Tensor.unbind: self._iterate}

    def end(self) -> None:
        self._unknowns.end()

    def _own_pixels(self, tensor: Tensor) -> Tensor:
        if not is_plain(tensor):
            return super()._own_pixels(tensor)
        return self._unknowns.dense(tensor.shape, tensor).requires_grad_(tensor.requires_grad)

    def seed_gradient(self, result: Tensor) -> Tensor:
        return self._unknowns.dense(result.shape, result)

    # ---- operators

    def run(
        self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor], keys: list[int]
    ) -> Any:
        if operator.allocates:
            return self._unknowns.allocate(operator, args, kwargs, tensors)
        if not self._touches_pixels(operator, keys):
            if not any(tensor.numel() > _LARGEST_REAL for tensor in tensors):
                return operator.overload(*args, **kwargs)
        special = FILTERS.get("nms" if operator.is_nms else operator.name)
        if special is not None:
            result = special(self._unknowns, operator, args, kwargs)
            if result is not NotImplemented:
                return result
        if operator.mutates:
            return self._unknowns.overwrite(operator, args, kwargs, tensors)
        return self._unknowns.by_shape(operator, args, kwargs, tensors)

    # ---- code that the dispatcher does not see into

    def run_foreign(self, name: str, run: Callable[[], Any], inputs: Any, context: Any) -> Any:
        if is_nms(name) and self.any_marked(inputs):
            return self._unknowns.suppress_nothing(inputs[0])
        if name not in OUTPUT_SHAPES:
            return run()
        if context is not None:
            context.d2flops_inputs = inputs
        return self._unknowns.dense(OUTPUT_SHAPES[name](*inputs), inputs[0])

    def run_foreign_backward(self, name: str, run: Callable[[], Any], context: Any) -> Any:
        if name not in OUTPUT_SHAPES:
            return run()
        pairs = zip(context.d2flops_inputs, context.needs_input_grad, strict=False)
        return tuple(self._unknowns.dense(x.shape, x) if needed else None for x, needed in pairs)

    def _export(self, function: Any, args: Any, kwargs: Any) -> Any:
        tensor, *rest = args
        mark = self.marks.of(tensor)
        if mark is None:
            return function(*args, **kwargs)
        self.decisions.decided = True
        self.decisions.pixels_lost |= function is not Tensor.tolist
        with private.no_dispatch():
            values = self._unknowns.stand_in(tensor.detach())
            if mark is Mark.DISTINCT:
                values = values[: self.guesses.groups()]
            elif mark is Mark.COUNT:
                values = values * self.guesses.count(1)
            elif (value := self.guesses.number(1)) != 1:
                values = torch.full_like(values, value if values.is_signed() else max(value, 0) > 0)
            return function(values, *rest, **kwargs)

    def _iterate(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A loop over `unique(labels)` would see every element as a class of its own."""
        if self.marks.of(args[0]) is Mark.DISTINCT and args[0].ndim == 1:
            return function(args[0][: self.guesses.groups()])
        return function(*args, **kwargs)

    def _lose(self, function: Any, args: Any, kwargs: Any) -> Any:
        self.decisions.pixels_lost |= self.marks.of(args[0]) is not None
        return function(*args, **kwargs)

    def _health(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Unknown values are taken to be finite."""
        tensor = args[0] if args else kwargs["input"]
        if self.marks.of(tensor) is None:
            return function(*args, **kwargs)
        finite = function in (torch.isfinite, Tensor.isfinite)
        with private.no_dispatch():
            return torch.full(tensor.shape, finite, dtype=torch.bool, device=tensor.device)
