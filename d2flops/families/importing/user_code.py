"""Importing the user's code: `file.py:function` and `package.module:Class.method`."""

import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from d2flops.anatomy import ancestors
from d2flops.errors import InputError, UnknownNameError, suggestion
from d2flops.families.importing.stubs import stubbed

_LONGEST_QUOTE = 400


def import_from_working_folder() -> None:
    """Put the working folder on `sys.path`, which an installed script starts without."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    path, name = path.resolve(), path.stem
    folder = path.parent
    if name == "__init__":  # it stands for its package
        folder, name = folder.parent, folder.name
    while name in sys.modules:  # once only: a second import would register its classes twice
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    sys.path.insert(0, str(folder))  # for the files beside it
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]  # or the next import would find half of it
        raise
    return module


def import_file_or_module(place: str, hint: str = "") -> ModuleType:
    """Import a `.py` file, or a dotted name. `hint` ends the error if there is no such module."""
    import_from_working_folder()
    # PointRend and DeepLab import OpenCV, which only a colour augmentation for training uses.
    lacks_opencv = place.startswith("detectron2.projects") and not importlib.util.find_spec("cv2")
    try:
        if place.endswith(".py"):
            return _import_file(Path(place).expanduser())
        with stubbed(["cv2"] if lacks_opencv else []):
            return importlib.import_module(place)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name in ancestors(place):
            raise InputError(
                f"Cannot import {place}: there is no module {error.name}. Install it, or run from "
                "the folder that holds it, or name its .py file."
                + (hint if error.name == place else "")
            ) from error
        raise InputError(f"Cannot import {place}: {import_failure(error)}") from error


def import_failure(error: ImportError) -> str:
    """Describe a failed import: where, its message, which may say what to build, and advice."""
    text = " ".join(str(error).split())[:_LONGEST_QUOTE].rstrip(".")
    files = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
    place = f" at {files[-1].filename}:{files[-1].lineno}" if files else ""
    advice = ""
    if missing := _missing_module(error):
        remedy = _other_version(missing) or "Install it"
        advice = f' {remedy}, or if counting needs nothing from it, pass `stubs=["{missing}"]`.'
    return f"{type(error).__name__}{place}: {text}.{advice}"


def _other_version(missing: str) -> str:
    """Advice for a name that an installed library lacks. Empty for an unbuilt extension."""
    package = missing.partition(".")[0]
    version = getattr(sys.modules.get(package), "__version__", None)
    if version is None or missing.endswith("._C"):
        return ""
    if package == "detectron2":
        return f"The project needs a newer detectron2 than {version}: install it from its git main"
    return f"Install the version of {package} that the project needs, in the place of {version}"


def _missing_module(error: BaseException | None) -> str | None:
    """The module or name that was not found, even if the project then raised another error."""
    while isinstance(error, ImportError):
        name = re.match(r"cannot import name '(\w+)' from (partially)?", str(error))
        # In a package that is still being imported, any but an extension is a circular import.
        if name and (name[1].startswith("_") or not name[2]):
            return f"{error.name}.{name[1]}"
        if isinstance(error, ModuleNotFoundError) and error.name:
            return error.name
        error = error.__cause__ or error.__context__
    return None


def find_function(reference: str, hint: str = "") -> Callable[..., Any]:
    """Import and return the callable that `FILE.py:NAME` or `MODULE:NAME` refers to."""
    place, _, path = reference.rpartition(":")
    if not place:
        raise InputError(f"{reference!r} names no function. Write MODULE:NAME or FILE.py:NAME.")
    found: Any = import_file_or_module(place, hint)
    for name in path.split("."):
        owner, found = found, getattr(found, name, None)
        if found is None:
            break
    if not callable(found):
        raise UnknownNameError(f"{place} has no function {path!r}.{suggestion(name, dir(owner))}")
    return found


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Its parameters without `*args` and `**kwargs`. Empty for some compiled functions."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def keywords_of(target: Any) -> set[str]:
    """The names of a function's parameters, or of those of a class's and its bases' `__init__`."""
    is_class = inspect.isclass(target)
    functions = [vars(cls).get("__init__") for cls in target.__mro__] if is_class else [target]
    return {p.name for f in filter(inspect.isfunction, functions) for p in parameters_of(f)}


def names_a_config(parameter: inspect.Parameter) -> bool:
    return parameter.name in ("cfg", "config")
