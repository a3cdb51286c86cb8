"""Caches that live outside a model: on its classes, and in the globals of their files.

A tensor left there by a count has no graph, or no values, and would spoil the next real run.
"""

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from d2flops.torch_utils.interrupts import Uninterrupted
from d2flops.torch_utils.objects import tensors_in

_LARGEST_DICT = 10_000
_LRU_CACHE = type(cache(int))


def _changed(before: dict[Any, Any], now: Any) -> list[Any]:
    if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
        return []
    return [key for key, value in now.items() if key not in before or before[key] is not value]


def _is_the_models(code: Any) -> bool:
    return (code.__module__ or "builtins").partition(".")[0] not in ("torch", "builtins")


def _closed_over(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            yield cell.cell_contents


class SharedCaches:
    """The dicts, lists and `lru_cache`s that a model's classes and their files hold."""

    def __init__(self, model: nn.Module) -> None:
        classes = {base for cls in set(map(type, model.modules())) for base in cls.__mro__}
        classes = set(filter(_is_the_models, classes))
        # A module may be given its code as a function, and then that function's file counts too.
        attributes = (value for module in model.modules() for value in vars(module).values())
        functions = {f for f in attributes if type(f) is FunctionType and _is_the_models(f)}
        files = {sys.modules.get(code.__module__) for code in (*classes, *functions)} - {None}
        self._owners = [*classes, *files]
        values = [
            value.__func__ if type(value) in (staticmethod, classmethod) else value
            for owner in self._owners
            for name, value in vars(owner).items()
            if not name.startswith("__")
        ]
        functions |= {
            value for cls in classes for value in vars(cls).values() if type(value) is FunctionType
        }
        #: All that those classes and files hold, and all that those functions have closed over.
        self.held_objects = values + [item for f in functions for item in _closed_over(f)]
        self._memoized = [value for value in self.held_objects if type(value) is _LRU_CACHE]
        self._lists = [value for value in values if type(value) is list]
        self._dicts = [v for v in values if issubclass(type(v), dict) and len(v) <= _LARGEST_DICT]

    @contextmanager
    def rolled_back(self) -> Iterator[None]:
        """Undo the block's changes to each of them that it puts a tensor in."""
        namespaces = [(owner, dict(vars(owner))) for owner in self._owners]
        dicts = [(cached, dict(dict.items(cached))) for cached in self._dicts]
        misses = [function.cache_info().misses for function in self._memoized]
        try:
            yield
        finally:
            with Uninterrupted():
                for owner, before in namespaces:
                    self._undo(
                        before, vars(owner), partial(setattr, owner), partial(delattr, owner)
                    )
                for cached, before in dicts:
                    self._undo(
                        before, dict(dict.items(cached)), cached.__setitem__, cached.__delitem__
                    )
                for function, earlier in zip(self._memoized, misses, strict=True):
                    if function.cache_info().misses != earlier:
                        function.cache_clear()

    def evict(self, is_unknown: Callable[[Tensor], Any]) -> None:
        """Also drop these tensors from lists, and from what was cached before."""

        def is_stale(value: Any) -> bool:
            return any(map(is_unknown, tensors_in(value)))

        for items in self._lists:
            if is_stale(items):
                items[:] = [item for item in items if not is_stale(item)]
        for cached in self._dicts:
            for key in [key for key, item in dict.items(cached) if is_stale(item)]:
                del cached[key]

    def _undo(self, before: dict[Any, Any], now: Any, put: Any, remove: Any) -> None:
        # Python itself keeps dunder names here, such as its record of warnings.
        changed = [key for key in _changed(before, now) if not str(key).startswith("__")]
        # Undo every change, not only the tensors: a flag beside one may say that it is cached.
        for key in changed if changed and tensors_in([now[key] for key in changed]) else ():
            put(key, before[key]) if key in before else remove(key)
