"""Finds the sizes that a report gives beside the cost: input size, boxes and output shapes."""

from collections.abc import Collection, Sized
from dataclasses import dataclass
from typing import Any

import torch

from d2flops.recording.calls import KernelCall, ModuleCall
from d2flops.recording.events import BoxCount, InputSize, OutputShapes
from d2flops.recording.executor import Executor
from d2flops.torch_utils import private
from d2flops.torch_utils.objects import tensors_in
from d2flops.torch_utils.operators import flat_tensors

_COLOURS = 3
_MOST_OUTPUT_SHAPES = 16


@dataclass
class _Running:
    """A running module, and the size that the image had there before the module did any work."""

    module: torch.nn.Module
    macs_at_start: int
    image_size: InputSize | None


class Sizes:
    """Looks at what goes into and comes out of the modules in a forward pass.

    The input's size is that of the image in the first module that works on it, after any resizing
    and padding. A tensor is the image only while it has the input's channels, so neither a text
    mask nor pixels folded into channels are mistaken for it.
    """

    def __init__(self, executor: Executor, box_heads: Collection[str]) -> None:
        self._executor, self._log, self._box_heads = executor, executor.log, box_heads
        self._running: list[_Running] = []
        self._has_input_size = False
        #: The storage of the first convolution's weight, and the images that it has run on.
        self._first_weight: int | None = None
        self._images = 0
        # A module may return several tensors, or run several times, as a head does on a pyramid.
        self._outputs: dict[str, dict[tuple[int, ...], None]] = {}

    def entered(self, call: ModuleCall) -> None:
        arguments = [*call.args, *call.kwargs.values()]
        if call.name in self._box_heads:
            self._log.add(BoxCount(call.name, _boxes_in(arguments)))
        if not self._has_input_size:
            size = next(filter(None, map(self._image_size, flat_tensors(arguments))), None)
            self._update_running_module(size)
            self._running.append(_Running(call.module, self._log.macs, size))

    def saw_padding_or_resizing(self, result: torch.Tensor) -> None:
        # A layer without children that pads is only making its own convolution keep the size.
        if self._running and next(self._running[-1].module.children(), None) is not None:
            self._update_running_module(self._image_size(result))

    def saw_convolution(self, kernel: KernelCall) -> None:
        features, weight = kernel.args[0], kernel.storage_ids[1]
        if self._first_weight in (None, weight) and features.ndim > 3:
            self._first_weight = weight
            self._images += len(features) * features.shape[2:-2].numel()

    def ran_per_channel(self) -> bool:
        """Whether the first convolution ran on an image for each channel of the input."""
        executor = self._executor
        return self._images == executor.input_planes > 0 and 1 not in executor.input_channels

    def left(self) -> None:
        """Log the input's size, if the module that has just ended is the first to work on it."""
        if not self._has_input_size:
            ended = self._running.pop()
            if ended.image_size and self._log.macs > ended.macs_at_start:
                self._log.add(ended.image_size)
                self._has_input_size = True
                self._running.clear()  # nothing is followed from now on

    def _update_running_module(self, size: InputSize | None) -> None:
        if size and self._running and self._log.macs == self._running[-1].macs_at_start:
            self._running[-1].image_size = size

    def _image_size(self, tensor: torch.Tensor) -> InputSize | None:
        """Its height and width, or None if it is not the image."""
        executor = self._executor
        if tensor.ndim != 4 or tensor.is_nested:
            return None
        if not (executor.taints.of(tensor) or executor.decisions.pixels_untracked):
            return None
        _, first, second, last = tensor.shape
        if last == _COLOURS and first > 4:  # channels last
            return InputSize(first, second)
        return InputSize(second, last) if first in (_COLOURS, *executor.input_channels) else None

    def saw_output(self, module: str, result: Any) -> None:
        with private.no_function_modes():
            shapes = [tuple(tensor.shape) for tensor in tensors_in(result) if not tensor.is_nested]
        if shapes:
            self._outputs.setdefault(module, {}).update(dict.fromkeys(shapes))

    def output_shapes(self) -> OutputShapes:
        most = _MOST_OUTPUT_SHAPES
        return OutputShapes(tuple((name, tuple(s)[:most]) for name, s in self._outputs.items()))


def _boxes_in(arguments: list[Any]) -> int:
    """How many boxes a head is given: as pooled features, or as each image's instances."""
    if arguments and isinstance(arguments[0], torch.Tensor):
        return len(arguments[0])
    per_image = arguments[-1] if arguments and isinstance(arguments[-1], list) else []
    return sum(len(instances) for instances in per_image if isinstance(instances, Sized))
