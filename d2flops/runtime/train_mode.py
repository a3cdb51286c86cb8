"""Putting a model in train or eval mode, without calling a `train` that does something else.

Some libraries give that name to the method that starts their trainer.
"""

import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from d2flops.runtime.wrappers import unwrapped

_NAME_OF_THE_MODE = re.compile(r"(\w+_)?mode|(is_)?train(ing)?|flag")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def set_mode(model: nn.Module, training: bool, reachable: Iterable[nn.Module]) -> None:
    """`reachable` are all the modules that the model's own `train` might go on to."""
    # A model that is already training keeps the layers that its owner put in eval mode.
    if training and getattr(unwrapped(model), "training", False):
        return
    # Any parent may call its children's methods, so the others are hidden behind torch's own.
    with ExitStack() as stack:
        for module in reachable:
            for name in ("train", "eval"):
                if not _only_switches(module, name) or _is_exported(module):
                    stack.enter_context(_as_in_torch(module, name))
        model.train(training)


@contextmanager
def _as_in_torch(module: nn.Module, name: str) -> Iterator[None]:
    attributes = vars(module)
    own = {name: attributes[name]} if name in attributes else {}
    attributes[name] = partial(getattr(nn.Module, name), module)
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(own)


def classes_with_another_train(model: nn.Module) -> list[str]:
    """Those among the model's modules whose `train` is not called."""
    others = (module for module in model.modules() if not _only_switches(module, "train"))
    return sorted({type(module).__name__ for module in others})


def _is_exported(module: nn.Module) -> bool:
    """An exported graph has its mode built in, and its `train` raises or rewrites it."""
    return isinstance(module, torch.fx.GraphModule) and "train" in vars(module)


def _only_switches(module: nn.Module, name: str) -> bool:
    """Whether its method keeps to `nn.Module`'s contract, with all that `super()` leads to."""
    owners = (module, *type(module).__mro__)
    methods = [vars(owner)[name] for owner in owners if name in vars(owner)]
    overrides = (method for method in methods if method is not getattr(nn.Module, name))
    return all(_has_the_signature(method, name) for method in overrides)


def _has_the_signature(method: Any, name: str) -> bool:
    try:
        parameters = [p for p in inspect.signature(method).parameters.values() if p.name != "self"]
    except (TypeError, ValueError):
        return False
    if parameters and parameters[0].kind is inspect.Parameter.VAR_POSITIONAL:
        code = getattr(inspect.unwrap(method), "__code__", None)
        return code is not None and {"super", name} <= set(code.co_names)  # it hands them on
    if name == "eval":
        return not parameters
    return (
        bool(parameters) and _is_the_mode(parameters[0]) and all(map(_is_optional, parameters[1:]))
    )


def _is_the_mode(parameter: inspect.Parameter) -> bool:
    return (
        parameter.kind in _POSITIONAL
        and _NAME_OF_THE_MODE.fullmatch(parameter.name) is not None
        and (parameter.default in (None, parameter.empty) or isinstance(parameter.default, bool))
        and parameter.annotation not in (str, "str")
    )


def _is_optional(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return is_variadic or parameter.default is not parameter.empty
