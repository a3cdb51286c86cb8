"""Choosing how each call is carried out at capacity: for real, by shape, or as a filter."""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from d2flops.recording.capacity.caps.columns import known_column
from d2flops.recording.capacity.caps.facts import RULES
from d2flops.recording.capacity.caps.open_filters import OpenFilters
from d2flops.recording.capacity.filters import FILTERS
from d2flops.recording.capacity.guesses import FALLING, RISING, Guesses, Variation
from d2flops.recording.capacity.meta_kernels import OUTPUT_SHAPES, most_kept_by, saved_by
from d2flops.recording.capacity.placeholders import is_plain
from d2flops.recording.capacity.ranges import check_ranges
from d2flops.recording.capacity.shapes import ShapeInference, map_arguments
from d2flops.recording.capacity.unknowns import Unknowns
from d2flops.recording.executor import Handler, Measured
from d2flops.recording.taint.table import Taint, TaintTable
from d2flops.recording.uncounted.hidden_filters import kept_next_to_nothing
from d2flops.torch_utils import private
from d2flops.torch_utils.objects import memory_of, tensors_in
from d2flops.torch_utils.operators import Operator, flat_tensors, is_named_like_nms, is_nms

# A real tensor of more elements, such as a dense attention mask, is not worth its memory.
_LARGEST_REAL = 1 << 27
_LARGEST_REAL_WHEN_SPARING = 1 << 16


class RanTooLong(BaseException):
    """Ends a trial. It is no `Exception`, so that the model's own handlers let it through."""


class Capacity(Measured):
    """Carries out the operators of one run, with no arithmetic on the pixels."""

    def __init__(
        self,
        taints: TaintTable,
        shapes: ShapeInference,
        variation: Variation,
        most_operators: int = sys.maxsize,
    ) -> None:
        super().__init__(taints)
        self.guesses = Guesses(self.event_log, self.scopes, variation)
        self.open_filters = OpenFilters()
        self.operators = 0
        #: From any of torch's generators, on any device.
        self.drew_random_numbers = False
        #: A filter kept fewer than all its elements, because of a cap.
        self.used_a_cap = False
        self._rules = () if variation.ignores_caps else RULES
        self._most_operators, self._largest_real = most_operators, _LARGEST_REAL
        self._unknowns = Unknowns(self, self.guesses, shapes)

    def handlers(self) -> dict[Any, Handler]:
        numbers = (Tensor.item, Tensor.__float__, Tensor.__int__)
        handlers = super().handlers() | dict.fromkeys(numbers, self.decisions.run_reading)
        return handlers | {Tensor.unbind: self._iterate}

    def end(self) -> None:
        self._pointed_at.clear()
        self._unknowns.end()

    def spare_memory(self, is_scarce: bool, even_for_small_inputs: bool) -> None:
        """Applies to the next operator."""
        when_scarce = 0 if even_for_small_inputs else _LARGEST_REAL_WHEN_SPARING
        self._largest_real = when_scarce if is_scarce else _LARGEST_REAL

    def _own_pixels(self, tensor: Tensor) -> Tensor:
        if not is_plain(tensor):
            return super()._own_pixels(tensor)
        twin = self._unknowns.dense(tensor.shape, tensor)
        if not private.has_own_dispatch(tensor) and not isinstance(tensor, nn.Parameter):
            with private.no_dispatch():  # on older torch it fails under the caller's own mode
                twin = twin.as_subclass(type(tensor))  # transforms may dispatch on the class
            vars(twin).update(vars(tensor))
        return twin.requires_grad_(tensor.requires_grad)

    def seed_gradient(self, result: Tensor) -> Tensor:
        return self._unknowns.dense(result.shape, result)

    def _mark(self, tensor: Tensor, holds_values: bool) -> None:
        self._unknowns.pretend_written(tensor, Taint.ASSUMED if holds_values else Taint.UNKNOWN)

    # ---- operators

    def run(
        self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor], keys: list[int]
    ) -> Any:
        self.operators += 1
        if self.operators > self._most_operators:
            raise RanTooLong
        self.drew_random_numbers |= operator.draws
        if operator.allocates:
            result = self._unknowns.allocate(operator, args, kwargs, tensors)
            return self._allocated(operator, result)
        if not self._touches_pixels(operator, keys):
            if not any(tensor.numel() > self._largest_real for tensor in tensors):
                check_ranges(operator, args, kwargs)
                return operator.overload(*args, **kwargs)
            self.has_spared_memory |= self._largest_real < _LARGEST_REAL
        unknowns = self._unknowns
        has_rules = operator.name in self._rules and not operator.has_out_arguments
        facts = unknowns.facts_of_result(operator, args, kwargs) if has_rules else ()
        unknowns.latest_filter = None
        result = self._on_unknowns(operator, args, kwargs, tensors)
        for target in operator.written(args, kwargs) if operator.mutates else ():
            unknowns.facts.forget(target)
        for fact in facts:
            unknowns.facts.add(flat_tensors([result])[0], fact)
        if unknowns.latest_filter is None:
            self.open_filters.saw_kernel(operator, tensors, keys, result)
        else:
            self.used_a_cap |= unknowns.latest_filter.is_capped
            self.open_filters.saw_filter(keys, result, *unknowns.latest_filter)
        return result

    def _on_unknowns(
        self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Any:
        special = FILTERS.get("nms" if operator.is_nms else operator.name)
        if special is not None:
            result = special(self._unknowns, operator, args, kwargs)
            if result is not NotImplemented:
                return result
        if operator.mutates:
            return self._unknowns.overwrite(operator, args, kwargs, tensors)
        return self._unknowns.by_shape(operator, args, kwargs, tensors)

    def _index(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function is Tensor.__getitem__ and self.taints.of(args[0]):
            if (column := known_column(self._unknowns.facts, *args)) is not None:
                return column
            self.open_filters.saw_slice(*args)
        return super()._index(function, args, kwargs)

    # ---- code that the dispatcher does not see into

    def run_foreign(self, name: str, run: Callable[[], Any], inputs: Any, context: Any) -> Any:
        if is_named_like_nms(name) and self.any_marked(inputs):
            boxes = tensors_in(inputs)[0]
            if is_nms(name):
                indices = boxes.new_empty(0, dtype=torch.int64)
                return self._suppress_nothing(boxes, indices, most_kept_by(name, inputs))
            if boxes.ndim in (1, 2):  # a variant, whose results we learn by running it
                with self.guesses.discarded():
                    result = run()
                return self._suppress_nothing(boxes, result)
        if name not in OUTPUT_SHAPES:
            return run()
        if context is not None:
            context.d2flops_inputs = map_arguments(list(inputs), _without_memory)
            context.save_for_backward(*saved_by(name, inputs))
        return self._unknowns.dense(OUTPUT_SHAPES[name](*inputs), inputs[0])

    def _suppress_nothing(self, boxes: Tensor, result: Any, most: int = sys.maxsize) -> Any:
        """The result of an NMS, with a row in each of its tensors for every box, up to `most`."""
        kept = self._unknowns.kept_at_least_one(min(len(boxes), most))

        def stretched(tensor: Tensor) -> Tensor:
            is_a_list = tensor.ndim and tensor.dtype is not torch.bool
            return self._unknowns.dense(
                [kept, *tensor.shape[1:]] if is_a_list else tensor.shape, tensor
            )

        result = map_arguments(result, stretched)
        self.open_filters.saw_filter([id(memory_of(boxes))], result, kept, most < sys.maxsize)
        return result

    def run_foreign_backward(self, name: str, run: Callable[[], Any], context: Any) -> Any:
        if name not in OUTPUT_SHAPES:
            return run()
        pairs = zip(context.d2flops_inputs, context.needs_input_grad, strict=False)
        return tuple(self._unknowns.dense(x.shape, x) if needed else None for x, needed in pairs)

    def _filtered_out_of_sight(self, result: Any, inputs: Any) -> None:
        super()._filtered_out_of_sight(result, inputs)
        if kept_next_to_nothing(result, inputs):
            self.guesses.number(0)  # the length is made up, and no trial can vary it

    def _export(self, function: Any, args: Any, kwargs: Any) -> Any:
        tensor, *rest = args
        mark = self.taints.of(tensor)
        if mark is None:
            return function(*args, **kwargs)
        self.decisions.decided = True
        self.decisions.pixels_lost |= function is not Tensor.tolist
        with private.no_dispatch():
            values = self._unknowns.stand_in(tensor.detach())
            if mark is Taint.DISTINCT:
                values = values[: self.guesses.groups()]
            elif mark is Taint.COUNT:
                self.guesses.derived()
            elif (change := self.guesses.array()) is not None:
                values = _for_a_trial(values, change)
            return function(values, *rest, **kwargs)

    def _share(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self.taints.of(args[0]):
            self.guesses.number(0)  # the other library sees zeros, and no trial can vary them
        return super()._share(function, args, kwargs)

    def _iterate(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A loop over `unique(labels)` would see every element as a class of its own."""
        if self.taints.of(args[0]) is Taint.DISTINCT and args[0].ndim == 1:
            return function(args[0][: self.guesses.groups()])
        return function(*args, **kwargs)

    def _health(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Unknown values are taken to be finite, unless the model itself made some infinite."""
        tensor = args[0] if args else kwargs["input"]
        if self.taints.of(tensor) is None or self.infinities.are_in(tensor):
            return function(*args, **kwargs)
        finite = function in (torch.isfinite, Tensor.isfinite)
        with private.no_dispatch():
            return torch.full(tensor.shape, finite, dtype=torch.bool, device=tensor.device)


def _without_memory(tensor: Tensor) -> Any:
    """All that `Unknowns.dense` needs to make its gradient."""
    return SimpleNamespace(shape=tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _for_a_trial(values: Tensor, change: float) -> Tensor:
    if change not in (RISING, FALLING):
        return torch.full_like(values, change if values.is_signed() else change > 0)
    ramp = torch.arange(values.numel(), device=values.device)
    ramp = ramp if change == RISING else ramp.flip(0)
    scaled = ramp / max(len(ramp) - 1, 1) if values.is_floating_point() else ramp
    return scaled.to(values.dtype).reshape(values.shape)
