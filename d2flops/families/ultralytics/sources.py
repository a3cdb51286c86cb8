"""What a `YOLO` object is called with: one image in any of its forms, and settings."""

import os
from typing import Any

import numpy as np
import torch
from PIL import Image

from d2flops.data.dataset import ImageInfo
from d2flops.errors import InputError
from d2flops.torch_utils.call import Call

# The predictor's arguments that bear only on what follows the network.
_FREE_SETTINGS = frozenset("verbose conf iou classes agnostic_nms stream retina_masks".split())
_USE_COUNT = "d2flops.count takes a dataset, and a Model with overrides such as imgsz."


def source_of(call: Call) -> torch.Tensor | Image.Image:
    """A batch that is ready, or an RGB image that is still to be letterboxed."""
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
