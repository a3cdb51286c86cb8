"""Importing the user's code: `file.py:function` and `package.module:function`."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

from d2flops.errors import InputError, UnknownNameError, suggestion

# A setup function registers names, and would fail on registering them a second time.
_already_run: list[Callable[..., Any]] = []


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    path, name = path.resolve(), path.stem
    while name in sys.modules:  # once only: a second import would register its classes twice
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    sys.path.insert(0, str(path.parent))  # for the files beside it
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _optional_opencv() -> Iterator[None]:
    """PointRend imports OpenCV, which only its colour augmentation for training uses."""
    importlib.import_module("detectron2.data")  # first, as it looks for the real one
    missing = importlib.util.find_spec("cv2") is None
    if missing:
        sys.modules["cv2"] = ModuleType("cv2")
    try:
        yield
    finally:
        if missing:
            del sys.modules["cv2"]


def _import(place: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if place.endswith(".py"):
        return _import_file(Path(place).expanduser())
    try:
        with _optional_opencv() if place.startswith("detectron2.projects") else nullcontext():
            return importlib.import_module(place)
    except ModuleNotFoundError as error:
        raise InputError(
            f"Cannot import {place}: there is no module {error.name}. "
            "Install it, or run from the folder that holds it."
            + " If it is meant as a family's prefix, check its spelling."
            * (error.name == place)
        ) from error


def find_function(reference: str) -> Callable[..., Any]:
    place, _, name = reference.rpartition(":")
    module = _import(place)
    function = getattr(module, name, None)
    if not callable(function):
        raise UnknownNameError(f"{place} has no function {name!r}.{suggestion(name, dir(module))}")
    return function


def run_setup(setup: str | Callable[..., Any]) -> list[Callable[[Any], Any]]:
    """Import a project and call its function, once in this process.

    A function that takes a config is not called, but returned for the family to call.
    """
    if isinstance(setup, str) and ":" not in setup:
        _import(setup)
        return []
    function = find_function(setup) if isinstance(setup, str) else setup
    parameters = list(inspect.signature(function).parameters.values())
    if parameters and (parameters[0].name in ("cfg", "config") or _is_required(parameters[0])):
        return [function]
    if function not in _already_run:
        function()
        _already_run.append(function)
    return []


def _is_required(parameter: inspect.Parameter) -> bool:
    variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not variadic
