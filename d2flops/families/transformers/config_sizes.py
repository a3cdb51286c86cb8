"""The input sizes that a config allows."""

import inspect
from functools import reduce
from typing import Any, NamedTuple

from d2flops.data.dataset import Size, padded

# Where a detector's config fixes the size, as its position embeddings or its anchors have it.
_FIXING_KEYS = (
    "image_size",
    "vision_config.image_size",
    "vision_config.backbone_config.image_size",
    "prompt_encoder_config.image_size",
    "anchor_image_size",
)
_CLASSIFIERS_OF_ONE_SIZE = ("vit", "deit", "beit", "swin")
# Its `image_size` is only that of the position embeddings, which it interpolates.
_ANY_SIZE = ("yolos",)


class ConfigSize(NamedTuple):
    """The size that a config was made for."""

    size: Size
    #: The model cannot run at any other.
    is_fixed: bool = False
    #: What the sides of any other size must be a multiple of.
    multiple: int = 1


def config_size(config: Any, is_a_detector: bool) -> ConfigSize | None:
    """None for a model that takes any size."""
    if not is_a_detector:
        size = _size_at(config, "image_size")
        return ConfigSize(size) if size and config.model_type in _CLASSIFIERS_OF_ONE_SIZE else None
    if config.model_type in _ANY_SIZE:
        return None
    if config.model_type == "omdet-turbo":  # only a backbone of timm's is built for one size
        side = getattr(config.backbone_config, "img_size", None)
        size = (side, side) if side else _size_at(config, "image_size")
        return size and ConfigSize(size, is_fixed=side is not None)
    keys = (key for key in _FIXING_KEYS if _declares(config, key.partition(".")[0]))
    if size := next(filter(None, (_size_at(config, key) for key in keys)), None):
        return ConfigSize(size, is_fixed=True)
    # A ViT that cuts its patches into a fixed number of windows, as in LW-DETR and RF-DETR.
    backbone = getattr(config, "backbone_config", None)
    windows = getattr(backbone, "num_windows_side", None) or getattr(backbone, "num_windows", None)
    size, patch = _size_at(backbone, "image_size"), _size_at(backbone, "patch_size")
    if windows and size and patch:
        return ConfigSize(padded(size, windows * patch[0]), multiple=windows * patch[0])
    return None


def _declares(config: Any, key: str) -> bool:
    """A config keeps any key that was saved with it, though the model never reads it."""
    cls = type(config)
    return hasattr(cls, key) or key in inspect.signature(cls.__init__).parameters


def _size_at(config: Any, key: str) -> Size | None:
    value = reduce(lambda holder, name: getattr(holder, name, None), key.split("."), config)
    if isinstance(value, int):
        return value, value
    return (value[0], value[-1]) if isinstance(value, list | tuple) and value else None
