"""Visiting each layer call, for the rules that depend on a module's class."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from d2flops.costs import Cost
from d2flops.recording.entries import Charge, Gap
from d2flops.recording.recorder import Recorder
from d2flops.runtime.call import Call, first_float_weight
from d2flops.runtime.guard import borrowed
from d2flops.runtime.objects import tensors_in


class Layer(NamedTuple):
    """A finished call of a module."""

    name: str
    module: Any
    args: tuple[Any, ...]
    output: Any
    #: The contractions that it ran itself, and not through a child.
    own: list[Cost]

    @property
    def input(self) -> torch.Tensor:
        return tensors_in(self.args)[0]

    @property
    def macs(self) -> int:
        return sum(cost.macs for cost in self.own)

    @property
    def macs_with_bias(self) -> int:
        return sum(cost.macs + cost.bias for cost in self.own)


class _Walker(Recorder):
    def __init__(self, model: nn.Module, visit: Any, is_opaque: Any, watching: Any) -> None:
        super().__init__(model, training=False)
        self._visit, self._is_opaque, self._watching = visit, is_opaque, watching
        self._opaque_depth = 0

    def run_module(self, name: str, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        entries, start = self.ledger.entries, len(self.ledger.entries)
        opaque = self._is_opaque(module)
        self._opaque_depth += opaque
        try:
            with nullcontext() if name else self._watching:
                output = super().run_module(name, module, forward, args, kwargs)
        finally:
            self._opaque_depth -= opaque
        if not self._opaque_depth:
            # Its children have taken their charges off the books by now.
            own = [entry.cost for entry in entries[start:] if type(entry) is Charge]
            entries[start:] = [e for e in entries[start:] if type(e) is Gap and not opaque]
            self._visit(Layer(name, module, (*args, *kwargs.values()), output, own))
        return output


def walk(
    model: nn.Module,
    call: Call,
    visit: Callable[[Layer], None],
    is_opaque: Callable[[nn.Module], bool] = lambda _: False,
    watching: AbstractContextManager[Any] | None = None,
) -> None:
    """Run the model in eval mode, and visit each module as its call ends.

    Nothing inside an opaque module is visited. `watching` is entered around the forward pass.
    """
    with borrowed(model, training=False):
        warn_of_gaps(_Walker(model, visit, is_opaque, watching or nullcontext()).record(call))


def warn_of_gaps(entries: Sequence[Any]) -> None:
    if names := sorted({entry.operator for entry in entries if type(entry) is Gap}):
        message = f"The count is a lower bound: d2flops.register_rule can price {', '.join(names)}."
        warnings.warn(message, stacklevel=4)


def blank_input(
    model: nn.Module, shape: Sequence[int], batch: int = 1, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Zeros on the model's device, and by default of its dtype."""
    return first_float_weight(model).new_zeros((batch, *shape), dtype=dtype)


def window(size: int | Sequence[int], dimensions: int) -> int:
    """The elements in a pooling window."""
    sides = [size] if isinstance(size, int) else list(size)
    return sides[0] ** dimensions if len(sides) == 1 else math.prod(sides)
