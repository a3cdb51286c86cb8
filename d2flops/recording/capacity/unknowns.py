"""Making unknown tensors, and running operators on them by shape alone."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from d2flops.recording.capacity.guesses import Guesses, cannot_go_on
from d2flops.recording.capacity.placeholders import (
    Placeholders,
    Spec,
    dense_spec,
    is_plain,
    lazy_zeros,
)
from d2flops.recording.capacity.shapes import ShapeInference, map_arguments
from d2flops.recording.decisions import Decisions
from d2flops.recording.marks import HOLDS_VALUES, Mark, Marks
from d2flops.runtime import private
from d2flops.runtime.objects import memory_of
from d2flops.runtime.operators import Operator, flat_tensors
from d2flops.runtime.source_lines import running_line

# Arithmetic on this few elements is done for real, on stand-in values. Python that reads a box's
# corners and then its width gets numbers that agree.
_FEW = 16
_LAZY_BYTES = 1 << 18
_ZEROS = {f"aten::{name}" for name in ("zeros", "zeros_like", "new_zeros")}


class Unknowns:
    """The unknown tensors of one run. They have shapes, and no values."""

    def __init__(
        self, marks: Marks, decisions: Decisions, guesses: Guesses, shapes: ShapeInference
    ) -> None:
        self.marks, self.decisions, self.guesses = marks, decisions, guesses
        self._shapes = shapes
        self._placeholders = Placeholders()
        #: Real memory that this run marked as unknown, in place of writing to it.
        self._overwritten: list[Any] = []

    def end(self) -> None:
        """The memory that the run pretended to overwrite is real again."""
        for memory in self._overwritten:
            self.marks.forget(id(memory))
        self._overwritten.clear()

    def new(self, spec: Spec, device: torch.device, mark: Mark = Mark.UNKNOWN) -> Tensor:
        tensor = self._placeholders.new(spec, device)
        self.marks.set(tensor, mark)
        return tensor

    def dense(
        self, shape: Sequence[int], like: Tensor, dtype: Any = None, mark: Mark = Mark.UNKNOWN
    ) -> Tensor:
        with private.no_dispatch():
            return self.new(dense_spec(shape, dtype or like.dtype), like.device, mark)

    def suppress_nothing(self, boxes: Tensor) -> Tensor:
        """What NMS returns. It always keeps one box, if it is given any."""
        self.decisions.decided = True
        kept = max(self.guesses.kept(len(boxes)), min(len(boxes), 1))
        return self.dense([kept], boxes, torch.int64)

    def stand_in(self, tensor: Tensor) -> Tensor:
        """What an unknown tensor reads as: true, one, or zero if it may be an index."""
        mark = self.marks.of(tensor)
        if mark is None or mark in HOLDS_VALUES or not is_plain(tensor):
            return tensor
        ones = tensor.is_floating_point() or tensor.dtype is torch.bool or mark is Mark.MASK
        return torch.full(tensor.shape, int(ones), dtype=tensor.dtype, device=tensor.device)

    def allocate(self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """A new tensor is real, even `ones_like(unknown)`. An `empty` one is filled with zeros."""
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
        """An operator's result, as unknown tensors of the right shapes."""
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
            return map_arguments(specs, partial(self.new, device=device), Spec)
        is_cast = operator.copies and specs.dtype is not torch.bool and self.is_mask(tensors[0])
        return self.new(specs, device, Mark.MASK if is_cast else Mark.UNKNOWN)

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
            self.decisions.decided |= operator.decides
            self.guesses.note("number")  # the shapes may have followed from the stand-ins
        for output in flat_tensors([result]):
            self.marks.set(output, Mark.ASSUMED if operator.decides else Mark.UNKNOWN)
        return result

    def overwrite(self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """An in-place operator writes nothing. Its targets become unknown."""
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
