"""How Ultralytics' predictors fit an image to a network."""

import math
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from d2flops.data.dataset import Size, padded

_GREY = 114 / 255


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
    """Left, right, top and bottom."""
    height, width = (outer[0] - inner[0]) / 2, (outer[1] - inner[1]) / 2
    return math.floor(width), math.ceil(width), math.floor(height), math.ceil(height)


def pad_evenly(image: torch.Tensor, size: Size) -> torch.Tensor:
    inner = (image.shape[-2], image.shape[-1])
    return image if inner == size else functional.pad(image, margins(inner, size), value=_GREY)
