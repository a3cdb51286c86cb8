"""The facts that a report gives beside the cost: the input's size, and each head's boxes."""

from collections.abc import Collection, Sized
from dataclasses import dataclass
from typing import Any

import torch

from d2flops.recording.calls import Scope
from d2flops.recording.events import BoxCount, InputSize
from d2flops.recording.executor import Measured
from d2flops.torch_utils.operators import Operator, flat_tensors

_COLOURS = 3


@dataclass
class _Running:
    """A running module, and the size that the image had there before the module did any work."""

    scope: Scope
    macs_at_start: int
    image_size: InputSize | None


class Landmarks:
    """Looks at the arguments of the modules in a forward pass.

    The input's size is that of the image in the first module that works on it, after any resizing
    and padding. A tensor is the image only while it has the input's channels, so neither a text
    mask nor pixels folded into channels are mistaken for it.
    """

    def __init__(self, execution: Measured, box_heads: Collection[str]) -> None:
        self._execution, self._event_log, self._box_heads = (
            execution,
            execution.event_log,
            box_heads,
        )
        self._running: list[_Running] = []
        self._has_input_size = False

    def entered(self, scope: Scope) -> None:
        arguments = [*scope.args, *scope.kwargs.values()]
        if scope.name in self._box_heads:
            self._event_log.add(BoxCount(scope.name, _boxes_in(arguments)))
        if not self._has_input_size:
            size = next(filter(None, map(self._image_size, flat_tensors(arguments))), None)
            self._update_caller(size)
            self._running.append(_Running(scope, self._event_log.macs, size))

    def saw_kernel(self, operator: Operator, result: Any) -> None:
        if not self._has_input_size and operator.pads_or_resizes and self._running:
            # A layer without children that pads is only making its own convolution keep the size.
            if next(self._running[-1].scope.module.children(), None) is not None:
                self._update_caller(self._image_size(result))

    def left(self) -> None:
        if not self._has_input_size:
            call = self._running.pop()
            if call.image_size and self._event_log.macs > call.macs_at_start:
                self._event_log.add(call.image_size)
                self._has_input_size = True
                self._running.clear()  # or their arguments would outlive the calls

    def _update_caller(self, size: InputSize | None) -> None:
        if size and self._running and self._event_log.macs == self._running[-1].macs_at_start:
            self._running[-1].image_size = size

    def _image_size(self, tensor: torch.Tensor) -> InputSize | None:
        execution = self._execution
        if tensor.ndim != 4 or tensor.is_nested:
            return None
        if not (execution.taints.of(tensor) or execution.decisions.pixels_lost):
            return None
        _, first, second, last = tensor.shape
        if last == _COLOURS and first > 4:  # channels last
            return InputSize(first, second)
        return InputSize(second, last) if first in (_COLOURS, *execution.input_channels) else None


def _boxes_in(arguments: list[Any]) -> int:
    """A head takes pooled features, or else whole feature maps and each image's instances."""
    if arguments and isinstance(arguments[0], torch.Tensor):
        return len(arguments[0])
    per_image = arguments[-1] if arguments and isinstance(arguments[-1], list) else []
    return sum(len(instances) for instances in per_image if isinstance(instances, Sized))
