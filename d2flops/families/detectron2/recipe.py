"""Reading a `Recipe`, the facts about training that decide its memory, from either config."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from d2flops.data.dataset import Size
from d2flops.families.recipes import Recipe, optimizer_kind, size_after_crop, size_after_resize


def yacs_recipe(cfg: Any) -> Recipe:
    """Also reads two keys that projects add: SOLVER.OPTIMIZER, and INPUT.IMAGE_SIZE for a crop."""
    size = size_after_resize(int(np.max(cfg.INPUT.MIN_SIZE_TRAIN)), cfg.INPUT.MAX_SIZE_TRAIN)
    crop = cfg.INPUT.CROP.TYPE if cfg.INPUT.CROP.ENABLED else ""
    # Cropping follows resizing for semantic segmentation, which adds this key, but not by default.
    crops_last = "SINGLE_CATEGORY_MAX_AREA" in cfg.INPUT.CROP
    if "lsj" in str(cfg.INPUT.get("DATASET_MAPPER_NAME")) and "IMAGE_SIZE" in cfg.INPUT:
        size = (cfg.INPUT.IMAGE_SIZE, cfg.INPUT.IMAGE_SIZE)
    elif crop == "absolute" and crops_last:
        size = (cfg.INPUT.CROP.SIZE[0], cfg.INPUT.CROP.SIZE[1])
    return Recipe(
        size=size if size[0] else None,
        mixes_orientations=not cfg.DATALOADER.ASPECT_RATIO_GROUPING or crop == "absolute_range",
        precision="fp16" if cfg.SOLVER.AMP.ENABLED else "fp32",
        optimizer=optimizer_kind(cfg.SOLVER.get("OPTIMIZER", "SGD")),
        keeps_an_average=bool(cfg.get("MODEL_EMA", {}).get("ENABLED")),
    )


def lazy_recipe(get: Callable[[str], Any], steps: list[Any], crops: Iterable[Any]) -> Recipe:
    """A LazyConfig's recipe. `get` reads a key. `crops` augment some images in place of `steps`."""
    is_grouped = get("dataloader.train.aspect_ratio_grouping") is not False
    # Such a crop can make a wide image tall, after batches were grouped by their proportions.
    may_turn = any(getattr(step, "crop_type", "") == "absolute_range" for step in [*steps, *crops])
    return Recipe(
        size=_largest_size(steps),
        mixes_orientations=not is_grouped or may_turn,
        precision="fp16" if get("train.amp.enabled") else "fp32",
        optimizer=optimizer_kind(get("optimizer._target_")),
        keeps_an_average=bool(get("train.model_ema.enabled")),
    )


def _largest_size(augmentations: Iterable[Any]) -> Size | None:
    """The largest image that detectron2's own augmentations make. Any others are ignored."""
    size: Size | None = None
    for step in augmentations:
        if hasattr(step, "short_edge_length"):
            size = size_after_resize(max(step.short_edge_length), step.max_size)
        elif hasattr(step, "target_height"):
            sides = (step.target_height, step.target_width)
            size = (round(sides[0] * step.max_scale), round(sides[1] * step.max_scale))
        elif hasattr(step, "shape"):
            size = tuple(step.shape)
        elif "absolute" in getattr(step, "crop_type", "absolute") and hasattr(step, "crop_size"):
            height, width = step.crop_size
            is_a_range = getattr(step, "crop_type", "") == "absolute_range"
            pads = getattr(step, "pad", False)
            size = size_after_crop((width if is_a_range else height, width), None if pads else size)
    return size
