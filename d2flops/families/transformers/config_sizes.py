"""The input sizes that a config allows."""

from functools import reduce
from typing import Any, NamedTuple

from d2flops.data.pictures import Size, padded

# Where a detector's config fixes the size, as its position embeddings or its anchors have it.
_FIXING_KEYS = (
    "image_size",
    "vision_config.image_size",
    "vision_config.backbone_config.image_size",
    "prompt_encoder_config.image_size",
    "anchor_image_size",
    "eval_size",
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
    if size := next(filter(None, (_size_at(config, key) for key in _FIXING_KEYS)), None):
        return ConfigSize(size, is_fixed=True)
    # A ViT that cuts its patches into a fixed number of windows, as in LW-DETR and RF-DETR.
    backbone = getattr(config, "backbone_config", None)
    windows = getattr(backbone, "num_windows_side", None) or getattr(backbone, "num_windows", None)
    size, patch = _size_at(backbone, "image_size"), _size_at(backbone, "patch_size")
    if windows and size and patch:
        return ConfigSize(padded(size, windows * patch[0]), multiple=windows * patch[0])
    return None


def _size_at(config: Any, key: str) -> Size | None:
    value = reduce(lambda holder, name: getattr(holder, name, None), key.split("."), config)
    if isinstance(value, int):
        return value, value
    return (value[0], value[-1]) if isinstance(value, list | tuple) and value else None
