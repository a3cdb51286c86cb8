"""Runs a model and visits each module call, for the tools that price a layer by its class."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from d2flops.anatomy import Anatomy
from d2flops.costs import CountedOp
from d2flops.families.registry import isolated_libraries
from d2flops.guard.model_guard import guarded_for_inference
from d2flops.recording.calls import ModuleCall
from d2flops.recording.events import Event, UncountedOp
from d2flops.recording.recorder import Recorder
from d2flops.recording.tracker import OpTracker
from d2flops.torch_utils.call import Call, first_float_weight
from d2flops.torch_utils.objects import tensors_in


class Layer(NamedTuple):
    """A finished call of a module."""

    name: str
    module: Any
    args: tuple[Any, ...]
    output: Any
    #: The MACs and the bias additions of the contractions that it ran itself, and not in a child.
    macs: int
    bias: int

    @property
    def input(self) -> torch.Tensor:
        """The first tensor among its arguments."""
        return tensors_in(self.args)[0]


class _Walker(OpTracker):
    """Visits each module as its call ends, with the costs that its children have not taken."""

    def __init__(self, visit: Any, is_opaque: Any, watching: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._visit, self._is_opaque, self._watching = visit, is_opaque, watching
        self._opaque_depth = 0

    def _run_module(self, call: ModuleCall, forward: Any) -> Any:
        start, opaque = len(self._log), self._is_opaque(call.module)
        self._opaque_depth += opaque
        try:
            with nullcontext() if call.name else self._watching:
                output = super()._run_module(call, forward)
        finally:
            self._opaque_depth -= opaque
        if not self._opaque_depth:
            taken = self._log.take_back(start, lambda e: opaque or type(e) is not UncountedOp)
            own = [event.cost for event in taken if type(event) is CountedOp]
            macs, bias = sum(cost.macs for cost in own), sum(cost.bias for cost in own)
            args = (*call.args, *call.kwargs.values())
            self._visit(Layer(call.name, call.module, args, output, macs, bias))
        return output


def walk(
    model: nn.Module,
    call: Call,
    visit: Callable[[Layer], None],
    is_opaque: Callable[[nn.Module], bool] = lambda _: False,
    watching: AbstractContextManager[Any] | None = None,
) -> None:
    """Run the model in eval mode, and visit each module as its call ends.

    Nothing is visited inside a module that `is_opaque` picks. `watching` is entered around the
    forward pass.
    """
    record(model, call, partial(_Walker, visit, is_opaque, watching or nullcontext()))


def record(model: nn.Module, call: Call, tracker: Callable[..., OpTracker]) -> list[Event]:
    """Run the model in eval mode under this kind of tracker, and warn of what stays uncounted."""
    with guarded_for_inference(model) as guard:
        recorder = Recorder(guard, False, Anatomy(), isolated_libraries, tracker_class=tracker)
        events = recorder.record(call)
    if names := sorted({event.operator for event in events if type(event) is UncountedOp}):
        message = f"The count is a lower bound: d2flops.register_rule can price {', '.join(names)}."
        warnings.warn(message, stacklevel=4)
    return events


def blank_input(
    model: nn.Module, shape: Sequence[int], batch: int = 1, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Zeros on the model's device, and by default of its dtype."""
    weight = first_float_weight(model)
    return torch.zeros((batch, *shape), dtype=dtype or weight.dtype, device=weight.device)


def window(size: int | Sequence[int], dimensions: int) -> int:
    """The elements in a pooling window."""
    sides = [size] if isinstance(size, int) else list(size)
    return sides[0] ** dimensions if len(sides) == 1 else math.prod(sides)
