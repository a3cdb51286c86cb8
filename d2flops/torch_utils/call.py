"""How a model is called: a sample as its arguments, and the names and device that it expects."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from d2flops.errors import InputError


class Call:
    """Arguments with keywords: `Call(image, mask=mask)` runs `model(image, mask=mask)`."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs

    def __repr__(self) -> str:
        parts = [*map(repr, self.args), *(f"{key}={value!r}" for key, value in self.kwargs.items())]
        return f"Call({', '.join(parts)})"


def as_call(inputs: Any) -> Call:
    """A plain tuple is the argument list; anything else, a named tuple too, is one argument."""
    if isinstance(inputs, Call):
        return inputs
    return Call(*inputs) if type(inputs) is tuple else Call(inputs)


def batch_size_of(call: Call) -> int | None:
    """How many images its first argument holds, if that is a list or a batch of them."""
    batch: Any = next(iter((*call.args, *call.kwargs.values())), None)
    if isinstance(batch, list) and batch:
        is_a_batch = isinstance(batch[0], Mapping) or getattr(batch[0], "ndim", 0) == 3
    else:
        is_a_batch = getattr(batch, "ndim", 0) == 4
    return len(batch) if is_a_batch else None


def signature_of(model: nn.Module) -> inspect.Signature:
    """How the model is called. Where that cannot be told, it is `(*args, **kwargs)`."""
    with suppress(TypeError, ValueError, AttributeError):
        if stated := vars(model).get("__signature__"):
            return stated
        forward = inspect.unwrap(model.forward)
        if isinstance(forward, torch.ScriptMethod):
            return inspect.Signature(list(map(_parameter_of, forward.schema.arguments[1:])))
        # A module that defines no `forward` has a `__call__` of its own.
        has_none = getattr(forward, "__func__", None) is nn.Module.forward
        return inspect.signature(model.__call__ if has_none else model.forward)
    return inspect.signature(lambda *args, **kwargs: None)


def _parameter_of(argument: Any) -> inspect.Parameter:
    default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
    name, kind = argument.name.partition(".")[0], inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Parameter(name, kind, default=default, annotation=str(argument.type))


def signature_text(model: nn.Module) -> str:
    """The signature for a message, such as "forward(rgb, thermal=None)"."""
    bare = (p.replace(annotation=p.empty) for p in signature_of(model).parameters.values())
    return f"forward({', '.join(map(str, bare))})"


def argument_names(model: nn.Module) -> list[str]:
    """The names of the model's positional arguments."""
    parameters = signature_of(model).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def merged(usual: Call, given: Call, model: nn.Module) -> Call:
    """The `usual` arguments, with the `given` ones added or in their place.

    Raises TypeError if the model cannot take them.
    """
    names, count = argument_names(model), len(given.args)
    kwargs = {k: v for k, v in usual.kwargs.items() if k not in names[:count]} | given.kwargs
    args = [*given.args, *usual.args[count:]]
    for position, name in list(enumerate(names))[count : len(args)]:
        args[position] = kwargs.pop(name, args[position])
    for position, (before, now) in enumerate(zip(usual.args, args, strict=False)):
        if isinstance(before, list) and isinstance(now, torch.Tensor):  # a batch as a list
            args[position] = list(now)
    signature_of(model).bind(*args, **kwargs)
    return Call(*args, **kwargs)


def first_float_weight(model: nn.Module) -> torch.Tensor:
    """The weight whose device and dtype inputs should take, or else an empty default tensor."""
    weights = (weight for weight in model.parameters() if weight.is_floating_point())
    return next(weights, torch.empty(0))


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(
            f"The model must be a torch.nn.Module, not {type(model).__name__}. "
            "Pass an instance, or wrap a function in one. d2flops.count takes a model's name."
        )
