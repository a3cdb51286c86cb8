"""`file.py:function` and `package.module:function`, for models and for `--setup`."""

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

from torch import nn

from d2flops.errors import InputError, UnknownNameError, suggestion
from d2flops.sources.models.detectron2_config import YacsConfig
from d2flops.sources.models.detectron2_models import Detectron2Subject
from d2flops.sources.models.subject import ModelOptions, Subject, no_published_weights
from d2flops.sources.models.timm_models import TimmSubject
from d2flops.sources.models.torchvision_models import TorchvisionDetector, is_detector
from d2flops.sources.models.transformers_models import TransformersSubject
from d2flops.sources.models.weights import Weights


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
        ) from error


def find_function(reference: str) -> Callable[..., Any]:
    place, _, name = reference.rpartition(":")
    module = _import(place)
    function = getattr(module, name, None)
    if not callable(function):
        raise UnknownNameError(f"{place} has no function {name!r}.{suggestion(name, dir(module))}")
    return function


def run_setup(reference: str) -> list[Callable[[Any], Any]]:
    """Import a project and call its function. One that takes a config is returned for later."""
    if ":" not in reference:
        _import(reference)
        return []
    function = find_function(reference)
    parameters = list(inspect.signature(function).parameters.values())
    if parameters and (parameters[0].name in ("cfg", "config") or _is_required(parameters[0])):
        return [function]
    function()
    return []


def _is_required(parameter: inspect.Parameter) -> bool:
    variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not variadic


def load_from_function(reference: str, options: ModelOptions) -> Subject:
    if options.pretrained:
        raise no_published_weights(reference)
    function, keywords = find_function(reference), options.keywords()
    if isinstance(function, nn.Module):
        raise InputError(f"{reference} is a model. Name a function that returns it.")
    try:
        inspect.signature(function).bind(**keywords)
    except TypeError as error:
        raise InputError(
            f"Cannot call {reference}: {error}. --set NAME=VALUE gives arguments."
        ) from error
    model = function(**keywords)
    if not isinstance(model, nn.Module):
        raise InputError(
            f"{reference} returned a {type(model).__name__}. Return a torch.nn.Module."
        )
    subject = _by_family(model)
    subject.weights = Weights(f"as {reference} left them", from_user_code=True)
    return subject


def _by_family(model: nn.Module) -> Subject:
    packages = {cls.__module__.partition(".")[0] for cls in type(model).__mro__}
    if is_detector(model):
        return TorchvisionDetector(model)
    if "transformers" in packages:
        return TransformersSubject(model)
    if hasattr(model, "pretrained_cfg") and "timm" in sys.modules:
        return TimmSubject(model)
    takes_dicts = "batched_inputs" in inspect.signature(model.forward).parameters
    if takes_dicts and importlib.util.find_spec("detectron2"):
        return Detectron2Subject(model, YacsConfig(None, ModelOptions()))
    return Subject(model)
