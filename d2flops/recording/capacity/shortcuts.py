"""Quick paths for views and element-wise calls, which are most of what a detector's code does.

A trip through the dispatcher back into Python costs several times what these calls do. They are
free, so there is nothing to book, and only their results matter.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from d2flops.recording.capacity.execution import LARGEST_KNOWN
from d2flops.recording.capacity.placeholders import Spec, is_plain, spec_of
from d2flops.recording.capacity.shapes import MOST_REMEMBERED
from d2flops.recording.marks import Mark
from d2flops.runtime import private

if TYPE_CHECKING:
    from d2flops.recording.capacity.recorder import CapacityRecorder

_VIEWS = "view permute transpose unsqueeze squeeze expand narrow select".split()
_ELEMENTWISE = "add sub mul div exp log2 sqrt floor clamp sigmoid relu eq gt ge lt le".split()
_PLAIN_INDEX = frozenset({int, type(None), type(...)})
_PLAIN_BOUND = frozenset({int, type(None)})
_NUMBERS = frozenset({int, float, bool})
_DENSE = (Tensor, torch.nn.Parameter)


class Shortcuts:
    def __init__(self, recorder: "CapacityRecorder") -> None:
        self._recorder, self._execution = recorder, recorder.execution
        self._marks = recorder.execution.marks.by_key
        self._results: dict[Any, Spec] = {}
        self.handlers: dict[Any, Any] = {Tensor.__getitem__: self._index}
        self.handlers.update({getattr(Tensor, name): self._view for name in _VIEWS})
        for owner in (Tensor, torch):
            self.handlers.update({getattr(owner, name): self._elementwise for name in _ELEMENTWISE})

    def _view(self, function: Any, args: Any, kwargs: Any) -> Any:
        if type(args[0]) not in _DENSE or kwargs or not _are_sizes(args[1:]):
            return function(*args, **kwargs)
        with private.no_dispatch():
            return function(*args)

    def _index(self, function: Any, args: Any, kwargs: Any) -> Any:
        tensor, index = args
        for part in index if type(index) is tuple else (index,):
            if type(part) is slice:
                is_plain = _PLAIN_BOUND.issuperset(map(type, (part.start, part.stop, part.step)))
            else:
                is_plain = type(part) in _PLAIN_INDEX
            if not is_plain or type(tensor) not in _DENSE:
                return self._execution.call(function, args, kwargs)
        with private.no_dispatch():
            return function(tensor, index)

    def _elementwise(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self._recorder.watches.by_key or "out" in kwargs or private.under_vmap():
            return function(*args, **kwargs)
        parts, unknown, largest = [function, *kwargs], None, 0
        for value in (*args, *kwargs.values()) if kwargs else args:
            kind = type(value)
            if kind in _NUMBERS:
                parts.append(kind)
            elif kind in _DENSE and is_plain(value):
                mark = self._marks.get(id(value.untyped_storage()))
                parts += (mark, value.shape, value.stride(), value.dtype)
                if mark is None:
                    largest = max(largest, value.numel())
                else:
                    unknown = value
            else:
                return function(*args, **kwargs)
        self._recorder.operators_run += 1
        if unknown is None and largest <= LARGEST_KNOWN:
            with private.no_dispatch():
                return function(*args, **kwargs)
        spec = self._results.get(key := tuple(parts))
        if spec is not None and unknown is not None:
            with private.no_dispatch():
                return self._execution.unknown(spec, unknown.device)
        result = function(*args, **kwargs)
        if self._execution.marks.of(result) is Mark.UNKNOWN:
            if len(self._results) > MOST_REMEMBERED:
                self._results.clear()
            self._results[key] = spec_of(result)
        return result


def _are_sizes(values: Any) -> bool:
    sizes = values[0] if len(values) == 1 and isinstance(values[0], list | tuple) else values
    return all(type(size) is int for size in sizes)
