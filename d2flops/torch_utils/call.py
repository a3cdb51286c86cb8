"""How a model is called: a sample as its arguments, and the names and device that it expects."""

import inspect
from collections.abc import Mapping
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


def argument_names(model: nn.Module) -> list[str]:
    """The names of the model's positional arguments. Empty for some scripted models."""
    try:
        forward = getattr(inspect.unwrap(model.forward), "__func__", None)
        # A module that defines no `forward` has a `__call__` of its own.
        called = model.__call__ if forward is nn.Module.forward else model.forward
        parameters = inspect.signature(called).parameters.values()
    except (TypeError, ValueError, AttributeError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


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
