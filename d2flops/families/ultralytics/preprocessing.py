"""What Ultralytics' predictor does before the network: reading an image, and letterboxing it."""

import math
import os
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from d2flops.data.dataset import ImageInfo, Size, padded
from d2flops.errors import InputError
from d2flops.torch_utils.call import Call

_GREY = 114 / 255
# The predictor's arguments that bear only on what follows the network.
_FREE_SETTINGS = frozenset("verbose conf iou classes agnostic_nms stream retina_masks".split())
_USE_COUNT = "d2flops.count takes a dataset, and a Model with overrides such as imgsz."


class Letterbox(NamedTuple):
    """Scales an image to fit `frame`, and pads it evenly to a multiple of `stride`."""

    frame: Size
    stride: int
    #: Pad it to the whole frame, as for an exported model.
    fills_the_frame: bool = False
    #: Stretch it to the frame, as RT-DETR does.
    stretches: bool = False

    def describe(self) -> str:
        frame = "x".join(map(str, self.frame))
        if self.stretches or self.fills_the_frame:
            return f"{'stretched' if self.stretches else 'letterboxed'} to {frame}"
        return f"letterboxed to fit {frame}, at stride {self.stride}"

    def scaled(self, original: Size) -> Size:
        """The image's own size within the letterbox."""
        if self.stretches:
            return self.frame
        scale = min(self.frame[0] / original[0], self.frame[1] / original[1])
        return max(round(original[0] * scale), 1), max(round(original[1] * scale), 1)

    def size(self, original: Size) -> Size:
        return self.frame if self.fills_the_frame else padded(self.scaled(original), self.stride)

    def apply(self, image: Image.Image) -> torch.Tensor:
        import cv2  # Ultralytics needs it too, and Pillow's bilinear filter gives other pixels

        original = (image.height, image.width)
        scaled = cv2.resize(np.array(image), self.scaled(original)[::-1])
        return pad_evenly(torch.from_numpy(scaled).permute(2, 0, 1) / 255, self.size(original))


def margins(inner: Size, outer: Size) -> tuple[int, int, int, int]:
    """The padding that centres `inner` in `outer`: left, right, top and bottom."""
    height, width = (outer[0] - inner[0]) / 2, (outer[1] - inner[1]) / 2
    return math.floor(width), math.ceil(width), math.floor(height), math.ceil(height)


def pad_evenly(image: torch.Tensor, size: Size) -> torch.Tensor:
    inner = (image.shape[-2], image.shape[-1])
    return image if inner == size else functional.pad(image, margins(inner, size), value=_GREY)


def source_of(call: Call) -> torch.Tensor | Image.Image:
    """What a `YOLO` object is called on: a ready batch, or an RGB image still to be letterboxed."""
    settings = dict(call.kwargs)
    sources = call.args or (settings.pop("source", None),)
    if refused := sorted(settings.keys() - _FREE_SETTINGS):
        raise InputError(f"A YOLO object cannot be counted with {refused[0]}=. {_USE_COUNT}")
    source: Any = sources[0] if len(sources) == 1 else sources
    if isinstance(source, torch.Tensor):
        return source[None] if source.ndim == 3 else source
    if isinstance(source, Image.Image):
        return source.convert("RGB")
    if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.shape[2:] == (3,):
        return Image.fromarray(source[..., ::-1])  # OpenCV's order
    if isinstance(source, str | os.PathLike) and os.path.isfile(source):
        return ImageInfo(str(source), path=str(source)).pixels()
    raise InputError(
        "A YOLO object is counted on a tensor, or on one image: a file on this machine, a PIL "
        f"image, or a BGR array of bytes. {_USE_COUNT}"
    )
