"""Carrying out operators on unknown tensors, by shape alone."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from d2flops.recording.capacity.filters import FILTERS
from d2flops.recording.capacity.guesses import Guesses, cannot_go_on
from d2flops.recording.capacity.placeholders import (
    Placeholders,
    Spec,
    dense_spec,
    is_plain,
    lazy_zeros,
)
from d2flops.recording.capacity.shapes import ShapeInference, map_arguments
from d2flops.recording.capacity.stubs import OUTPUT_SHAPES
from d2flops.recording.marks import HOLDS_VALUES, Mark
from d2flops.recording.measured import Measured
from d2flops.runtime import private
from d2flops.runtime.call import Call
from d2flops.runtime.objects import memory_of
from d2flops.runtime.operators import Operator, flat_tensors, is_nms
from d2flops.runtime.source_lines import running_line

# Arithmetic on this few elements is done for real, on stand-in values. Python that reads a box's
# corners and then its width gets numbers that agree.
_FEW = 16
# A known tensor of more elements, such as a dense attention mask, is not worth its memory.
LARGEST_KNOWN = 1 << 27
_LAZY_BYTES = 1 << 18
_ZEROS = {f"aten::{name}" for name in ("zeros", "zeros_like", "new_zeros")}


class Capacity(Measured):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.guesses = Guesses()
        self._placeholders = Placeholders()
        self._shapes = ShapeInference()
        #: Known memory that this run marked, in place of writing to it.
        self._overwritten: list[Any] = []
        self.handlers[Tensor.unbind] = self._iterate
        self.handlers[Tensor.data_ptr] = self.handlers[Tensor.__dlpack__] = self._lose

    def begin(self, call: Call) -> Call:
        self._placeholders.renew()
        call = super().begin(call)
        self.guesses.begin(self.entries)
        return call

    def end(self) -> None:
        for memory in self._overwritten:
            self.marks.forget(id(memory))
        self._overwritten.clear()

    # ---- making and reading unknown tensors

    def unknown(self, spec: Spec, device: torch.device, mark: Mark = Mark.UNKNOWN) -> Tensor:
        tensor = self._placeholders.new(spec, device)
        self.marks.set(tensor, mark)
        return tensor

    def dense_unknown(
        self, shape: Sequence[int], like: Tensor, dtype: Any = None, mark: Mark = Mark.UNKNOWN
    ) -> Tensor:
        with private.no_dispatch():
            return self.unknown(dense_spec(shape, dtype or like.dtype), like.device, mark)

    def _own_pixels(self, tensor: Tensor) -> Tensor:
        if not is_plain(tensor):
            return super()._own_pixels(tensor)
        return self.dense_unknown(tensor.shape, tensor).requires_grad_(tensor.requires_grad)

    def seed_gradient(self, result: Tensor) -> Tensor:
        return self.dense_unknown(result.shape, result)

    def suppress_nothing(self, boxes: Tensor) -> Tensor:
        """What NMS returns. It always keeps one box, if it is given any."""
        self.decided = True
        kept = max(self.guesses.kept(len(boxes)), min(len(boxes), 1))
        return self.dense_unknown([kept], boxes, torch.int64)

    def stand_in(self, tensor: Tensor) -> Tensor:
        """What an unknown tensor reads as: true, one, or zero if it may be an index."""
        mark = self.marks.of(tensor)
        if mark is None or mark in HOLDS_VALUES or not is_plain(tensor):
            return tensor
        ones = tensor.is_floating_point() or tensor.dtype is torch.bool or mark is Mark.MASK
        return torch.full(tensor.shape, int(ones), dtype=tensor.dtype, device=tensor.device)

    # ---- operators

    def run(
        self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor], keys: list[int]
    ) -> Any:
        if operator.allocates:
            return self._allocate(operator, args, kwargs, tensors)
        if not self._touches_pixels(operator, keys):
            if not any(tensor.numel() > LARGEST_KNOWN for tensor in tensors):
                return operator.overload(*args, **kwargs)
        special = FILTERS.get("nms" if operator.is_nms else operator.name)
        if special is not None:
            result = special(self, operator, args, kwargs)
            if result is not NotImplemented:
                return result
        if operator.mutates:
            return self.overwrite(operator, args, kwargs, tensors)
        return self.by_shape(operator, args, kwargs, tensors)

    def _allocate(self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """`ones_like(unknown)` is known. What would be uninitialised is zero."""
        uninitialised = "empty" in operator.name and "quantized" not in operator.name
        plain = kwargs.get("layout") in (None, torch.strided) and not operator.mutates
        if not plain or not (uninitialised or operator.name in _ZEROS):
            return operator.overload(*args, **kwargs)
        device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        if device.type == "cpu" and all(map(is_plain, tensors)):
            spec = self._shapes.outputs(operator, args, kwargs)
            if spec.nbytes > _LAZY_BYTES:
                return lazy_zeros(spec)
        result = operator.overload(*args, **kwargs)
        return result.zero_() if uninitialised and not result.is_quantized else result

    def by_shape(self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        makes_exotic = operator.name.startswith(("aten::quantize_", "aten::_to_sparse"))
        if makes_exotic or not all(map(is_plain, tensors)):
            return self._on_stand_ins(operator, args, kwargs)
        try:
            specs = self._shapes.outputs(operator, args, kwargs)
        except (RuntimeError, TypeError, AttributeError):
            # There is no meta kernel. If the call itself is wrong, the real kernel will say so.
            return self._on_stand_ins(operator, args, kwargs)
        single = type(specs) is Spec
        if (not single or specs.numel <= _FEW) and all(t.numel() <= _FEW for t in tensors):
            if single or all(type(s) is Spec and s.numel <= _FEW for s in specs or [None]):
                if (result := self._assume(operator, args, kwargs, tensors)) is not None:
                    return result
        device = kwargs.get("device") or max(tensors, key=Tensor.dim).device
        if not single:
            return map_arguments(specs, partial(self.unknown, device=device), Spec)
        is_cast = operator.copies and specs.dtype is not torch.bool and self.is_mask(tensors[0])
        return self.unknown(specs, device, Mark.MASK if is_cast else Mark.UNKNOWN)

    def is_mask(self, tensor: Tensor) -> bool:
        return tensor.dtype is torch.bool or self.marks.of(tensor) is Mark.MASK

    def _assume(self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """Compute for real on stand-ins. None where they do not suit the operator."""
        marks = set(map(self.marks.of, tensors)) - {None}
        if not marks or (operator.copies and self.is_mask(tensors[0]) and Mark.COUNT not in marks):
            return None
        try:
            result = operator.overload(*map_arguments(args, self.stand_in), **kwargs)
        except (RuntimeError, IndexError):
            return None
        for output in flat_tensors([result]):
            if marks == {Mark.COUNT}:
                self.marks.set(output, Mark.COUNT)
            elif output.dtype is torch.bool:
                self.marks.set(output)
            else:
                if output.is_floating_point():
                    output.nan_to_num_(1.0, 1.0, 1.0)
                self.marks.set(output, Mark.ASSUMED)
        return result

    def _on_stand_ins(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        """Run the real kernel to learn its output shapes."""
        try:
            result = operator.overload(*map_arguments(args, self.stand_in), **kwargs)
        except NotImplementedError as error:
            reason = f"{operator.name} has no kernel for this device, nor a fake one for its shapes"
            raise cannot_go_on(running_line(), reason) from error
        if operator.decides or not (operator.formula or operator.is_free):
            self.decided |= operator.decides
            self.guesses.note("number")  # the shapes may have followed from the stand-ins
        for output in flat_tensors([result]):
            self.marks.set(output, Mark.ASSUMED if operator.decides else Mark.UNKNOWN)
        return result

    def overwrite(self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        targets = operator.written(args, kwargs)
        if all(self.marks.of(target) in (Mark.ASSUMED, Mark.COUNT) for target in targets):
            if all(tensor.numel() <= _FEW for tensor in tensors):
                if (result := self._assume(operator, args, kwargs, tensors)) is not None:
                    return result
        if any(not target.numel() for target in targets) and operator.has_out_arguments:
            specs = self._shapes.outputs(operator, args, kwargs)
            for target, spec in zip(
                targets, [specs] if type(specs) is Spec else specs, strict=True
            ):
                storage = self._placeholders.new(spec, target.device).untyped_storage()
                target.set_(storage, 0, spec.shape, spec.stride)
        for target in targets:
            if self.marks.of(target) is None:
                self._overwritten.append(memory_of(target))
            self.marks.set(target)
        returned = operator.returned_count
        return targets[0] if returned == 1 else tuple(targets[:returned]) or None

    # ---- code that the dispatcher does not see into

    def run_foreign(self, name: str, run: Callable[[], Any], inputs: Any, context: Any) -> Any:
        if is_nms(name) and self.any_marked(inputs):
            return self.suppress_nothing(inputs[0])
        if name not in OUTPUT_SHAPES:
            return run()
        if context is not None:
            context.d2flops_inputs = inputs
        return self.dense_unknown(OUTPUT_SHAPES[name](*inputs), inputs[0])

    def run_foreign_backward(self, name: str, run: Callable[[], Any], context: Any) -> Any:
        if name not in OUTPUT_SHAPES:
            return run()
        pairs = zip(context.d2flops_inputs, context.needs_input_grad, strict=False)
        return tuple(self.dense_unknown(x.shape, x) if needed else None for x, needed in pairs)

    def _export(self, function: Any, args: Any, kwargs: Any) -> Any:
        tensor, *rest = args
        mark = self.marks.of(tensor)
        if mark is None:
            return function(*args, **kwargs)
        self.decided = True
        self.lost |= function is not Tensor.tolist
        with private.no_dispatch():
            values = self.stand_in(tensor.detach())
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
        self.lost |= self.marks.of(args[0]) is not None
        return function(*args, **kwargs)

    def _health(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Unknown values are taken to be finite."""
        tensor = args[0] if args else kwargs["input"]
        if self.marks.of(tensor) is None:
            return function(*args, **kwargs)
        finite = function in (torch.isfinite, Tensor.isfinite)
        with private.no_dispatch():
            return torch.full(tensor.shape, finite, dtype=torch.bool, device=tensor.device)
