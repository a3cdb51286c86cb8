"""Stubs: empty modules in the place of extensions that a project imports but that are not built."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import numpy as np

from d2flops.anatomy import ancestors
from d2flops.errors import StubError


def _segment_ids(colours: Any) -> Any:
    """Decode COCO's panoptic format, in which a pixel's red, green and blue spell an id."""
    return np.asarray(colours, np.int32) @ np.array([1, 1 << 8, 1 << 16], np.int32)


# Every panoptic mapper calls this one, and its package is not on PyPI.
_KNOWN_FUNCTIONS = {"panopticapi.utils.rgb2id": _segment_ids}


def _is_importing() -> bool:
    """Whether a file's top level is running, inside the nearest call from d2flops."""
    is_at_a_top_level = False
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        if frame.f_globals.get("__name__", "").startswith("d2flops."):
            return is_at_a_top_level
        code = frame.f_code  # that of `eval` is called "<module>" too, but has no file
        is_at_a_top_level |= code.co_name == "<module>" and code.co_filename != "<string>"
    return False


class _Stub(ModuleType):
    """A module that has every attribute, each of them a stub too.

    Calling a stub is an error, except as a file is imported. That gives a stub too, so a function
    that it decorates, such as a Triton kernel, is an error only if the model calls it.
    """

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        path = f"{self.__name__}.{name}"
        return _KNOWN_FUNCTIONS.get(path) or _Stub(path)

    def __getitem__(self, key: Any) -> "_Stub":
        return self  # as in `kernel[grid](...)`, or an annotation

    __iter__ = None  # or `__getitem__` would make it endless

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_importing():
            decorates_a_class = len(args) == 1 and not kwargs and isinstance(args[0], type)
            return args[0] if decorates_a_class else self
        raise StubError(
            f"{self.__name__} was called, but `stubs=` made it an empty stub. "
            "Build or install it, or use a config that does not call it."
        )

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        """A class may derive from it, but no object of that class can be made."""
        return (type(self.__name__, (), {"__new__": lambda *_, **__: self()}),)


class _Finder(MetaPathFinder, Loader):
    """Imports the named modules, and all below them, as stubs."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = set(names)
        self.parents = {name.rpartition(".")[0] for name in names}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not self._names.isdisjoint(ancestors(name)):
            return ModuleSpec(name, self, is_package=True)
        if name in self.parents and (real := PathFinder.find_spec(name, path)):
            if real.submodule_search_locations is None:
                self.add_names_in(name)
        return None

    def add_names_in(self, file: str) -> None:
        """No finder is asked for `from file import name`, but `sys.modules` is."""
        for name in self._names:
            if name.rpartition(".")[0] == file:
                spec = ModuleSpec(name, self, is_package=True)
                sys.modules.setdefault(name, importlib.util.module_from_spec(spec))

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Stub(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


@contextmanager
def stubbed(names: Collection[str]) -> Iterator[None]:
    """A context in which these names import as stubs, unless they are already loaded."""
    if not names:
        yield
        return
    # Import these first, or they would keep stubs for good, and detectron2 would call a stub cv2.
    for library in filter(importlib.util.find_spec, ("torchvision", "detectron2")):
        importlib.import_module(library)
    finder = _Finder(names)
    sys.meta_path.insert(0, finder)
    for parent in finder.parents & sys.modules.keys():
        if not hasattr(sys.modules[parent], "__path__"):
            finder.add_names_in(parent)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name, module in list(sys.modules.items()):
            if isinstance(module, _Stub) and module.__loader__ is finder:
                del sys.modules[name]
