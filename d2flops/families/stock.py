"""Telling stock code, which is a library's own code as it was released, from everything else.

A family may take shortcuts, such as one run for many image sizes, only for stock code. A subclass,
a hook, a replaced method or a rule of the user's could make the cost depend on anything.
"""

import sys
import sysconfig
from abc import ABCMeta
from collections.abc import Hashable, Iterable, Iterator
from enum import Enum
from functools import cached_property, partial
from types import FunctionType
from typing import Any

import torch
from torch import nn

from d2flops.data.dataset import Size
from d2flops.families.subject import Subject
from d2flops.recording.events import Event, InputSize
from d2flops.torch_utils import private, rules
from d2flops.torch_utils.objects import SCALARS

_TORCH = ("torch", "builtins", "collections")
# The settings of layers that may differ between height and width.
_PER_SIDE = """kernel_size stride padding output_padding dilation output_size size scale_factor
    window_size shift_size""".split()


class Library:
    """Checks that a model is stock code from given packages, such as "detectron2.layers"."""

    def __init__(self, *packages: str) -> None:
        self._packages = packages
        self._roots = {name.partition(".")[0] for name in (*packages, "torch")}

    def made_all_of(self, model: nn.Module) -> bool:
        """Whether every module, and every object that one holds, is stock here or in torch."""
        modules = list(model.modules())
        return all(map(self._is_unchanged, modules)) and self._is_unpatched(map(type, modules))

    def made(self, module: nn.Module) -> bool:
        """Whether one module's own code is stock, whatever its children are."""
        return self._is_unchanged(module) and self._is_unpatched([type(module)])

    def has_its_own(self, cls: type) -> bool:
        """Whether one class, and the functions of the library that it may call, are stock."""
        return self._is_unpatched([cls])

    def _includes(self, name: str | None, more: tuple[str, ...] = ()) -> bool:
        return f"{name}.".startswith(tuple(f"{package}." for package in (*self._packages, *more)))

    def _is_unchanged(self, module: nn.Module) -> bool:
        cls = type(module)
        if not self._includes(cls.__module__, ("torch.nn.modules",)):
            return False
        if private.has_forward_hooks(module) or rules.rule_for_class(cls):
            return False
        # An attribute with a method's name replaces that method.
        return all(
            self._is_known(value) and not callable(getattr(cls, name, None))
            for name, value in vars(module).items()
        )

    def _is_known(self, value: Any) -> bool:
        if type(value) in SCALARS or isinstance(value, torch.Tensor):
            return True
        if isinstance(value, Enum):  # a constant, wherever in the library it is defined
            return type(value).__module__.partition(".")[0] in self._roots
        code = value if type(value) in (FunctionType, ABCMeta) else type(value)
        return self._includes(code.__module__, _TORCH)

    def _is_unpatched(self, classes: Iterable[type]) -> bool:
        """Whether no function of these classes, or of the library's files, is from a project."""
        files = [module for name, module in list(sys.modules.items()) if self._includes(name)]
        owners = [*files, *{base for cls in set(classes) for base in cls.__mro__}]
        values = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
        folders = self._installed_folders()
        return all(_is_from(folders, function) for function in _functions_among(values))

    def _installed_folders(self) -> tuple[str, ...]:
        """Where stock code lies: Python's folders, and the packages', which may be checkouts."""
        folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
        for package in self._roots:
            folders += getattr(sys.modules.get(package), "__path__", ())
        return (*folders, "<frozen")


def _functions_among(values: Iterable[Any]) -> Iterator[FunctionType]:
    for value in values:
        if type(value) in (staticmethod, classmethod):
            value = value.__func__
        elif type(value) is partial:
            value = value.func
        if type(value) is FunctionType:
            yield value


def _is_from(folders: tuple[str, ...], function: FunctionType) -> bool:
    file = function.__code__.co_filename
    was_generated = file == "<string>" and function.__name__.startswith("__")  # as dataclasses do
    return was_generated or file.startswith(folders)


class PaddingDetector(Subject):
    """A detector that pads its images. If it is stock, sizes that are padded alike share a run."""

    def _padded(self, original: Size) -> Size | None:
        """The size after resizing and padding, or None unless that alone decides the cost."""
        raise NotImplementedError

    @cached_property
    def _treats_sides_alike(self) -> bool:
        """Whether stock layers cost the same on an image and on its transpose."""
        settings = (vars(module).get(name) for module in self.model.modules() for name in _PER_SIDE)
        return all(len(set(value)) <= 1 for value in settings if isinstance(value, tuple | list))

    def cost_key(self, original: Size) -> Hashable:
        if (size := self._padded(original)) is None:
            return original
        return tuple(sorted(size)) if self._treats_sides_alike else size

    def size_events(self, original: Size) -> tuple[Event, ...]:
        size = self._padded(original)
        return () if size is None else (InputSize(*size),)
