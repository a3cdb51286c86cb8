"""The arguments that a user describes in `inputs=`, each as `[NAME=]SHAPE[:DTYPE]`."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from d2flops.data.dataset import Size
from d2flops.errors import InputError
from d2flops.families.subject import Subject
from d2flops.torch_utils.call import argument_names, signature_text

_SIDES = ("H", "W")
_SPELLING = re.compile(r"(?:(?P<name>[^\W\d]\w*)=)?(?P<shape>[^=:]+)(?::(?P<dtype>\w+))?")
_DTYPES = """float32 float16 bfloat16 float64 int64 int32 int16 int8 uint8 bool complex64 float half
    double long int""".split()
_MOST_ELEMENTS = 1 << 31
_FORM = "Write [NAME=]SHAPE[:DTYPE], as in 1x4xHxW, mask=1xHxW:bool or 1x77:int64."


class InputSpec(NamedTuple):
    """One argument of the model. Without a name it is positional."""

    name: str
    #: "H" and "W" stand for the image's height and width.
    shape: tuple[int | str, ...]
    dtype: torch.dtype | None = None

    @property
    def holds_pixels(self) -> bool:
        """Whether it is made from the image."""
        return not set(_SIDES).isdisjoint(self.shape)

    def __str__(self) -> str:
        dtype = f":{str(self.dtype).removeprefix('torch.')}" if self.dtype else ""
        return f"{self.name}{'=' if self.name else ''}{'x'.join(map(str, self.shape))}{dtype}"

    def tensor(self, image: torch.Tensor, float_type: torch.dtype) -> torch.Tensor:
        """The argument for a prepared (C, H, W) image. `float_type` is the model's."""
        sides = dict(zip(_SIDES, image.shape[-2:], strict=True))
        shape = [sides[size] if isinstance(size, str) else size for size in self.shape]
        if math.prod(shape) > _MOST_ELEMENTS:
            raise InputError(f"`inputs=` has {self}, of over {_MOST_ELEMENTS:,} elements.")
        if self.holds_pixels and not any(image.stride()):  # capacity mode's image has only a shape
            return image.new_zeros((), dtype=self.dtype).expand(shape)
        if self.holds_pixels:
            return _as_type(self._arranged(image), self.dtype).expand(shape).contiguous()
        dtype = self.dtype or float_type
        if not dtype.is_floating_point:  # 1 is a valid token or index, and keeps all in a mask
            return torch.ones(shape, dtype=dtype)
        return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(dtype)

    def _arranged(self, image: torch.Tensor) -> torch.Tensor:
        """The image with its axes where the shape has them. It is grey if none fits its colours."""
        height, width = map(self.shape.index, _SIDES)
        fitting = [axis for axis, size in enumerate(self.shape) if axis and size == len(image)]
        channels = min(fitting, key=lambda axis: abs(axis - height), default=0)
        if not channels:
            image = image.float().mean(0, keepdim=True).to(image.dtype)
        padded = image.reshape(*image.shape, *[1] * (len(self.shape) - 3))
        return padded.movedim((0, 1, 2), (channels, height, width))


def _as_type(pixels: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if dtype is torch.bool:  # of both values, since a mask's true may mean either keep or ignore
        return pixels > pixels.float().mean()
    if dtype is torch.uint8 and pixels.is_floating_point():
        pixels = pixels.clamp(0, 1) * 255
    elif dtype and not (dtype.is_floating_point or dtype.is_complex or dtype is torch.uint8):
        return _as_type(pixels, torch.bool).to(dtype)  # a map of labels
    return pixels.to(dtype or pixels.dtype)


def parse_inputs(texts: Sequence[str], subject: Subject) -> list[InputSpec]:
    """Read the descriptions. An error shows the model's signature."""

    def refusal(cause: str) -> InputError:
        return InputError(f"`inputs=` {cause} The model takes {signature_text(subject.model)}.")

    specs = []
    for text in texts:
        found = _SPELLING.fullmatch(text.replace(" ", ""))
        sizes = re.split("[X×]", found["shape"].upper()) if found else [""]
        if not found or not all(re.fullmatch("[1-9][0-9]{0,9}|H|W", size) for size in sizes):
            raise refusal(f"has {text!r}. {_FORM}")
        sides = sorted(size for size in sizes if size in _SIDES)
        if sides and (sides != list(_SIDES) or sizes[0] in _SIDES):
            raise refusal(f"has {text!r}. Put the batch first, and H and W once each: 1x3xHxW.")
        if found["dtype"] not in (None, *_DTYPES):
            raise refusal(f"has the type {found['dtype']!r}. Use float32, int64, bool or the like.")
        shape = tuple(size if size in _SIDES else int(size) for size in sizes)
        dtype = getattr(torch, found["dtype"]) if found["dtype"] else None
        specs.append(InputSpec(found["name"] or "", shape, dtype))
    batches = {spec.shape[0] for spec in specs if len(spec.shape) > 3} | {1}
    for spec in specs:
        if spec.shape[1:] == _SIDES and spec.shape[0] not in batches:
            raise refusal(f"has {spec}. Put the batch first: 1x{spec.shape[0]}xHxW.")
    names = [spec.name for spec in specs if spec.name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise refusal(f"gives {repeated[0]} twice.")
    return specs


def size_without_images(specs: Sequence[InputSpec], subject: Subject) -> Size | None:
    """If the specs leave the model no use for images, a size for the one that is made anyway."""
    first = next(iter(argument_names(subject.model)), "")
    of_the_image = [spec for spec in specs if spec.name in ("", first)]
    if any(spec.holds_pixels for spec in specs) or not specs:
        return None
    if not of_the_image and subject.needs_an_image:
        return None
    shape = (of_the_image or specs)[0].shape
    return (int(shape[-2]), int(shape[-1])) if len(shape) > 3 else (32, 32)


def pixel_arguments(specs: Sequence[InputSpec]) -> set[str | int]:
    """The names, or else the positions, of the arguments that hold pixels."""
    positional = enumerate(spec for spec in specs if not spec.name)
    positions = {position for position, spec in positional if spec.holds_pixels}
    return {*positions, *(spec.name for spec in specs if spec.name and spec.holds_pixels)}
