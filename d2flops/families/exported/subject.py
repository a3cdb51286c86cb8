"""Feeding an exported model the inputs that its file says it takes."""

from typing import Any

import torch
from PIL import Image

from d2flops.data.dataset import Size
from d2flops.data.targets import Targets
from d2flops.families.exported.program import Program
from d2flops.families.inputs import InputSpec
from d2flops.families.plain.subject import PlainSubject
from d2flops.torch_utils import private
from d2flops.torch_utils.call import Call, signature_of

_MOST_CHANNELS_LAST = 4


class ScriptSubject(PlainSubject):
    """A script that takes a list of tensors gets one of images, as torchvision's detectors do."""

    def call(self, image: torch.Tensor, original: Size, targets: Targets | None) -> Call:
        types = [one.annotation for one in signature_of(self.model).parameters.values()]
        return Call([image] if types[:1] == ["List[Tensor]"] else image[None])


class ProgramSubject(PlainSubject):
    """The image is the first input that is (3, H, W), or has four or more dimensions."""

    needs_an_image = False

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._examples = {str(node.target): node.meta["val"] for node in program.inputs}
        image = next(filter(_is_an_image, self._examples.values()), None)
        sides = () if image is None else tuple(image.shape[_axes_of_sides(image)])
        is_fixed = bool(sides) and all(type(side) is int for side in sides)
        self._size: Any = sides if is_fixed else None
        self.assumed_resizing = "to the size that it was exported with" if is_fixed else "none"
        self.own_inputs = [str(_spec(name, one, sides)) for name, one in self._examples.items()]

    def input_size(self, original: Size) -> Size:
        return self._size or original

    def prepare(self, image: Image.Image, resize: bool) -> torch.Tensor:
        is_resized = resize and self._size
        return super().prepare(image.resize(self._size[::-1]) if is_resized else image, resize)

    def with_inputs(self, call: Call, given: Call) -> Call:
        """A (C, H, W) input is described as a batch of one."""
        call = super().with_inputs(call, given)
        named = dict(zip(self._examples, call.args, strict=False)) | call.kwargs
        extra = {name for name, one in self._examples.items() if named[name].ndim == one.ndim + 1}
        return Call(**{name: t.squeeze(0) if name in extra else t for name, t in named.items()})

    def trainable_batch(self, call: Call) -> Call:
        return call  # its batch size may be fixed


def _is_an_image(example: torch.Tensor) -> bool:
    is_in_colour = example.ndim == 3 and str(example.shape[0]) == "3"
    return (example.ndim > 3 or is_in_colour) and example.dtype not in (torch.bool, torch.int64)


def _axes_of_sides(image: torch.Tensor) -> slice:
    last = image.shape[-1]
    is_channels_last = image.ndim > 3 and type(last) is int and last <= _MOST_CHANNELS_LAST
    return slice(-3, -1) if is_channels_last else slice(-2, None)


def _spec(name: str, example: torch.Tensor, sides: tuple[Any, ...]) -> InputSpec:
    """It has H and W where it has the image's sides. A dynamic batch is 1."""
    shape: list[Any] = list(map(private.example_size, example.shape))
    if shape and type(example.shape[0]) is not int:
        shape[0] = 1
    if example.ndim > 2 and str(tuple(example.shape[_axes_of_sides(example)])) == str(sides):
        shape[_axes_of_sides(example)] = "H", "W"
    has_no_batch = not shape or (example.ndim == 3 and shape[0] == 3 and "H" in shape)
    dtype = None if example.dtype is torch.float32 else example.dtype
    return InputSpec(name, (1, *shape) if has_no_batch else tuple(shape), dtype)
