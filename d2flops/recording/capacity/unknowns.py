"""Making unknown tensors, and running operators on them by shape alone."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from d2flops.recording.capacity.caps import masks as mask_rules  # noqa: F401  (they add to RULES)
from d2flops.recording.capacity.caps import samplers as sampler_rules  # noqa: F401  (they add to RULES)
from d2flops.recording.capacity.caps.facts import RULES, Cap, Facts
from d2flops.recording.capacity.caps.thresholds import ORDERINGS, Ranked, cap_at
from d2flops.recording.capacity.guesses import Guesses, Site, cannot_go_on
from d2flops.recording.capacity.placeholders import (
    Placeholders,
    Spec,
    dense_spec,
    is_plain,
    lazy_zeros,
)
from d2flops.recording.capacity.ranges import check_ranges
from d2flops.recording.capacity.shapes import ShapeInference, map_arguments
from d2flops.recording.executor import Measured
from d2flops.recording.taint.table import HOLDS_VALUES, Taint
from d2flops.recording.uncounted.hidden_filters import kept_next_to_nothing
from d2flops.torch_utils import private
from d2flops.torch_utils.objects import memory_of
from d2flops.torch_utils.operators import Operator, flat_tensors
from d2flops.torch_utils.source_lines import running_line

# Arithmetic on this few elements is done for real, on stand-in values. Python that reads a box's
# corners and then its width gets numbers that agree.
_FEW = 16
_THRESHOLD_VALUE = 0.6180339887
_LAZY_BYTES = 1 << 18
_ZEROS = {f"aten::{name}" for name in ("zeros", "zeros_like", "new_zeros")}
_FULL = ("aten::new_full", "aten::full_like")


class Filtered(NamedTuple):
    """What a filter did."""

    kept: int
    #: Its mask was known to hold a limited number of true elements.
    is_capped: bool


class Unknowns:
    """The unknown tensors of one run. They have shapes, and no values."""

    def __init__(self, execution: Measured, guesses: Guesses, shapes: ShapeInference) -> None:
        self.taints, self.decisions = execution.taints, execution.decisions
        self.infinities, self.guesses = execution.infinities, guesses
        self.facts = Facts(self.taints)
        #: Set by each filter, for whoever called it to read.
        self.latest_filter: Filtered | None = None
        self._thresholds: dict[float, tuple[Ranked, Site]] = {}
        self._shapes = shapes
        self._placeholders = Placeholders()
        #: Real memory that this run marked as unknown, in place of writing to it.
        #: The references are weak, so that it is freed when a real run would free it.
        self._overwritten: list[weakref.ref[Any]] = []

    def end(self) -> None:
        """The memory that the run pretended to overwrite is real again."""
        for reference in self._overwritten:
            if (memory := reference()) is not None:
                self.taints.forget(id(memory))
        self._overwritten.clear()

    def new(self, spec: Spec, device: torch.device, mark: Taint = Taint.UNKNOWN) -> Tensor:
        tensor = self._placeholders.new(spec, device)
        self.taints.set(tensor, mark)
        return tensor

    def dense(
        self, shape: Sequence[int], like: Tensor, dtype: Any = None, mark: Taint = Taint.UNKNOWN
    ) -> Tensor:
        with private.no_dispatch():
            return self.new(dense_spec(shape, dtype or like.dtype), like.device, mark)

    def kept(self, most: int, mask: Tensor | None = None) -> int:
        """How many elements a filter on unknown values selects."""
        self.decisions.decided = True
        kept = self.guesses.kept(most, mask)
        is_capped = mask is not None and most < mask.numel() and bool(self.facts.get(mask, Cap))
        self.latest_filter = Filtered(kept, is_capped)
        return kept

    def kept_at_least_one(self, most: int) -> int:
        """For NMS and `unique`, which never return nothing if they are given something."""
        return max(self.kept(most), min(most, 1))

    def number(self, tensor: Tensor, value: float) -> float:
        """What Python gets for one unknown element that is no count."""
        fact = self.facts.get(tensor, Ranked)
        threshold = fact.at(tensor) if fact and isinstance(value, float) else None
        if threshold is not None:  # a value that nothing else has, to know it when it comes back
            value = _THRESHOLD_VALUE + len(self._thresholds) * 1e-9
        value = self.guesses.number(value, self.decisions.is_reading_a_number())
        if threshold is not None and self.guesses.last_read is not None:
            self._thresholds[value] = threshold, self.guesses.last_read
        return value

    def facts_of_result(self, operator: Operator, args: Any, kwargs: Any) -> list[Any]:
        """Ask before the operator runs, since it may overwrite its arguments."""
        name, bound = operator.name, operator.bind(args, kwargs)
        found = [fact for rule in RULES[name] for fact in rule(self.facts, name, bound)]
        if name in ORDERINGS and type(bound[1]) is float and bound[1] in self._thresholds:
            threshold, site = self._thresholds[bound[1]]
            if (cap := cap_at(self.facts, name, bound[0], threshold)) is not None:
                self.guesses.was_used_as_a_threshold(site)
                found.append(cap)
        return found

    def pretend_written(self, tensor: Tensor, mark: Taint = Taint.UNKNOWN) -> None:
        if self.taints.of(tensor) is None:
            self._overwritten.append(weakref.ref(memory_of(tensor)))
        self.taints.set(tensor, mark)

    def stand_in(self, tensor: Tensor) -> Tensor:
        """What an unknown tensor reads as: true, one, or zero if it may be an index."""
        mark = self.taints.of(tensor)
        if mark is None or mark in HOLDS_VALUES or not is_plain(tensor):
            return tensor
        ones = tensor.is_floating_point() or tensor.dtype is torch.bool or mark is Taint.MASK
        return torch.full(tensor.shape, int(ones), dtype=tensor.dtype, device=tensor.device)

    def allocate(self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """A new tensor is real, even `ones_like(unknown)`. An `empty` one is filled with zeros."""
        uninitialised = operator.leaves_uninitialised and "quantized" not in operator.name
        plain = kwargs.get("layout") in (None, torch.strided) and not operator.mutates
        is_zero = operator.name in _ZEROS or (operator.name in _FULL and args[-1] == 0)
        if not plain or not (uninitialised or is_zero):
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
        makes_exotic = operator.name.startswith(
            ("aten::quantize_", "aten::_to_sparse", "aten::_sparse_")
        )
        if makes_exotic or not all(map(is_plain, tensors)):
            return self._on_stand_ins(operator, args, kwargs, tensors)
        try:
            specs = self._shapes.outputs(operator, args, kwargs)
        except (RuntimeError, TypeError, AttributeError, ValueError):
            # There is no meta kernel. If the call itself is wrong, the real kernel will say so.
            return self._on_stand_ins(operator, args, kwargs, tensors)
        single = type(specs) is Spec
        if (not single or specs.numel <= _FEW) and all(t.numel() <= _FEW for t in tensors):
            if single or all(type(s) is Spec and s.numel <= _FEW for s in specs or [None]):
                if (result := self._assume(operator, args, kwargs, tensors)) is not None:
                    return result
        device = kwargs.get("device") or max(tensors, key=Tensor.dim).device
        if not single:
            return map_arguments(specs, partial(self.new, device=device), Spec)
        is_cast = operator.copies and specs.dtype is not torch.bool and self.is_mask(tensors[0])
        return self.new(specs, device, Taint.MASK if is_cast else Taint.UNKNOWN)

    def is_mask(self, tensor: Tensor) -> bool:
        return tensor.dtype is torch.bool or self.taints.of(tensor) is Taint.MASK

    def _assume(self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """Compute for real on stand-ins. None where they do not suit the operator."""
        taints = set(map(self.taints.of, tensors)) - {None}
        if not taints or (
            operator.copies and self.is_mask(tensors[0]) and Taint.COUNT not in taints
        ):
            return None
        try:
            result = self._run_on_stand_ins(operator, args, kwargs)
        except (RuntimeError, IndexError):
            return None
        for output in flat_tensors([result]):
            if taints == {Taint.COUNT}:
                self.taints.set(output, Taint.COUNT)
                if output.dtype is torch.bool:
                    self.guesses.compared_counts.update(n for n in args if type(n) is int)
            elif output.dtype is torch.bool:
                self.taints.set(output, Taint.UNKNOWN)
            else:
                if output.is_floating_point():
                    output.nan_to_num_(1.0, 1.0, 1.0)
                self.taints.set(output, Taint.ASSUMED)
        return result

    def _as_zeros(self, tensor: Tensor) -> Tensor:
        return torch.zeros_like(tensor) if self.taints.of(tensor) else tensor

    def _run_on_stand_ins(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        # Each row of an ROI operator's boxes starts with the index of its image.
        holds_indices = operator.is_foreign and "roi" in operator.name.lower()
        args = map_arguments(args, self._as_zeros if holds_indices else self.stand_in)
        check_ranges(operator, args, kwargs)
        return operator.overload(*args, **kwargs)

    def _on_stand_ins(
        self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Any:
        """Run the real kernel to learn its output shapes."""
        try:
            result = self._run_on_stand_ins(operator, args, kwargs)
        except NotImplementedError as error:
            reason = f"{operator.name} has no kernel for this device, nor a fake one for its shapes"
            raise cannot_go_on(running_line(), reason) from error
        is_a_filter = operator.decides or (
            operator.is_foreign and kept_next_to_nothing(result, tensors)
        )
        if is_a_filter or not (operator.formula or operator.is_free):
            self.decisions.decided |= is_a_filter
            self.guesses.number(0)  # the shapes may have followed from the stand-ins
        for output in flat_tensors([result]):
            self.taints.set(output, Taint.ASSUMED if operator.decides else Taint.UNKNOWN)
        return result

    def overwrite(self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """An in-place operator writes nothing. Its targets become unknown."""
        targets = operator.written(args, kwargs)
        if all(self.taints.of(target) in (Taint.ASSUMED, Taint.COUNT) for target in targets):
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
            self.pretend_written(target)
        if operator.returns_new_tensors:  # as a fake quantizer does, beside updating its range
            return self.by_shape(operator, args, kwargs, tensors)
        returned = operator.returned_count
        return targets[0] if returned == 1 else tuple(targets[:returned]) or None
