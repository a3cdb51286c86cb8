"""Keeping a run's tensors out of the caches on a model's classes and in the globals of their files.

A tensor left there has the wrong autograd graph or, in capacity mode, no real values, and would
spoil the next real run. The caches are not the model's own, so one that gains no tensor is kept.
"""

import gc
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from d2flops.torch_utils.interrupts import Uninterrupted
from d2flops.torch_utils.objects import tensors_in

_LARGEST_DICT = 10_000
_LRU_CACHE = type(cache(int))


class SharedCaches:
    """The variables, dicts, lists and `lru_cache`s of a model's classes and of their files."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        classes = {base for cls in set(map(type, modules)) for base in cls.__mro__}
        classes = set(filter(_is_model_code, classes))
        # A module may be given its code as a function, and then that function's file counts too.
        attributes = (value for module in modules for value in vars(module).values())
        functions = {f for f in attributes if type(f) is FunctionType and _is_model_code(f)}
        files = {sys.modules.get(code.__module__) for code in (*classes, *functions)} - {None}
        self._owners = [*classes, *files]
        values = [
            value.__func__ if type(value) in (staticmethod, classmethod) else value
            for owner in self._owners
            for name, value in vars(owner).items()
            if not name.startswith("__")
        ]
        functions |= {f for cls in classes for f in vars(cls).values() if type(f) is FunctionType}
        #: All that those classes and files hold, and all that those functions have closed over.
        self.held_objects = values + [item for f in functions for item in _closed_over(f)]
        self._lru = [_LruCache(f, modules) for f in self.held_objects if type(f) is _LRU_CACHE]
        self._lists = [value for value in values if type(value) is list]
        self._dicts = [v for v in values if issubclass(type(v), dict) and len(v) <= _LARGEST_DICT]

    @contextmanager
    def rolled_back(self) -> Iterator[None]:
        """Undo the block's changes to each class, file, dict or `lru_cache` that gains a tensor."""
        namespaces = [(owner, dict(vars(owner))) for owner in self._owners]
        dicts = [(cached, dict(dict.items(cached))) for cached in self._dicts]
        statistics = [(lru, lru.function.cache_info()) for lru in self._lru]
        try:
            yield
        finally:
            with Uninterrupted():
                for owner, before in namespaces:
                    _undo(before, vars(owner), partial(setattr, owner), partial(delattr, owner))
                for cached, before in dicts:
                    _undo(before, dict(dict.items(cached)), cached.__setitem__, cached.__delitem__)
                for lru, earlier in statistics:
                    if lru.function.cache_info() != earlier:  # the block called it
                        lru.clear_if_it_gained_a_tensor()

    def evict(self, is_unknown: Callable[[Tensor], Any]) -> None:
        """Drop each item of the lists and dicts that holds a tensor whose values are unknown.

        `rolled_back` misses those that a run put in a list, or inside a dict's earlier item.
        """

        def is_stale(value: Any) -> bool:
            return any(map(is_unknown, tensors_in(value)))

        for items in filter(is_stale, self._lists):
            items[:] = [item for item in items if not is_stale(item)]
        for cached in self._dicts:
            for key in [key for key, item in dict.items(cached) if is_stale(item)]:
                del cached[key]


def _is_model_code(code: Any) -> bool:
    return (code.__module__ or "builtins").partition(".")[0] not in ("torch", "builtins")


def _closed_over(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            yield cell.cell_contents


def _undo(before: dict[Any, Any], now: Any, put: Any, remove: Any) -> None:
    """Give a mapping its earlier values back, if any of its new values holds a tensor."""
    if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
        return
    changed = [key for key, value in now.items() if key not in before or before[key] is not value]
    # Python itself keeps dunder names here, such as its record of warnings.
    changed = [key for key in changed if not str(key).startswith("__")]
    if tensors_in([now[key] for key in changed]):
        for key in changed:  # not only the tensors: a flag beside one may say that it is cached
            put(key, before[key]) if key in before else remove(key)


class _LruCache:
    """A `functools.lru_cache` and what it held at first. It can only be emptied as a whole."""

    def __init__(self, function: Any, modules: list[nn.Module]) -> None:
        self.function, self._modules = function, modules
        self._first_contents, self._first_misses = self._contents(), function.cache_info().misses

    def _contents(self) -> list[Any]:
        """Its arguments and results, some of them in dicts. Only `gc` can list them."""
        parts = gc.get_referents(self.function)
        dicts = [part for part in parts if type(part) is dict]
        return [part for part in parts if type(part) is not dict] + gc.get_referents(*dicts)

    def clear_if_it_gained_a_tensor(self) -> None:
        if self.function.cache_info().misses == self._first_misses:
            return
        # A cached method has its module among the arguments, and that is restored by other means.
        seen, pending = set(map(id, self._first_contents + self._modules)), self._contents()
        while pending:
            kind = type(item := pending.pop())
            if id(item) in seen or issubclass(kind, type | ModuleType):
                continue
            seen.add(id(item))
            if issubclass(kind, Tensor):
                self.function.cache_clear()
                self._first_misses = 0
                return
            if issubclass(kind, np.ndarray):
                pending.append(item.base)  # the tensor behind `.numpy()`
            else:
                pending += _closed_over(item) if kind is FunctionType else gc.get_referents(item)
