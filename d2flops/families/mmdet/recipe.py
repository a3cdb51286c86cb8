"""What a config says about training: its largest image, its precision and its optimizer."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np

from d2flops.data.dataset import Size
from d2flops.families.mmdet.config import class_name
from d2flops.families.mmdet.datasets import nested_datasets
from d2flops.families.recipes import Recipe, optimizer_kind, size_after_crop, size_after_resize


def recipe_of(cfg: Any) -> Recipe:
    loader, wrapper = cfg.get("train_dataloader") or {}, cfg.get("optim_wrapper") or {}
    preprocessor = cfg.model.get("data_preprocessor") or {}
    batch_steps = preprocessor.get("batch_augments") or ()
    pipelines = (one.get("pipeline") or () for one in nested_datasets(cfg, "train_dataloader"))
    steps = list(chain(*pipelines, batch_steps))
    precision = "bf16" if "bfloat16" in str(wrapper.get("dtype")) else "fp16"
    # Batches are grouped by the proportions that their images had before any crop.
    is_grouped = "AspectRatio" in class_name(loader.get("batch_sampler"))
    may_mix = not is_grouped or "absolute_range" in str(steps)
    return Recipe(
        size=_largest_size(steps, None),
        mixes_orientations=may_mix and _largest_size(batch_steps, None) is None,
        precision=precision if "Amp" in class_name(wrapper) else "fp32",
        optimizer=optimizer_kind((wrapper.get("optimizer") or {}).get("type")),
        keeps_an_average=any("EMA" in class_name(hook) for hook in cfg.get("custom_hooks") or ()),
        images_in_one=1 + sum(map(_images_added, steps)),
    )


def _images_added(step: Any) -> int:
    """How many further images a step of the pipeline pastes into one."""
    kind = class_name(step)
    return 3 if "Mosaic" in kind else int("MixUp" in kind or "CopyPaste" in kind)


def _largest_size(steps: Iterable[Any], size: Size | None) -> Size | None:
    """The largest size after these steps, from the largest before. Unknown steps keep it."""
    for step in steps:
        if not isinstance(step, Mapping):
            continue
        if class_name(step) == "RandomChoice":
            size = _largest([_largest_size(branch, size) for branch in step["transforms"]])
        else:
            size = _size_after(step, size) or size
    return size


def _largest(sizes: Iterable[Size | None]) -> Size | None:
    return max(filter(None, sizes), key=lambda size: size[0] * size[1], default=None)


def _size_after(step: Mapping[str, Any], size: Size | None) -> Size | None:
    """The largest (height, width) after one step, or None. Configs write (width, height)."""
    kind = class_name(step)
    if "random_size_range" in step:
        return (max(step["random_size_range"]),) * 2
    if "Resize" in kind and "height" in step:
        return step["height"], step["width"]
    if "Resize" in kind and (scales := step.get("scales") or step.get("scale")):
        pairs = np.array([scales] * 2 if isinstance(scales, int) else scales)
        pairs = (pairs.reshape(-1, 2) * max(step.get("ratio_range") or [1])).astype(int).tolist()
        if step.get("keep_ratio"):
            return _largest(size_after_resize(min(pair), max(pair)) for pair in pairs)
        return _largest((height, width) for width, height in pairs)
    if "Mosaic" in kind and (scale := step.get("img_scale")):
        return 2 * scale[1], 2 * scale[0]
    if size and (border := step.get("border")) and "Affine" in kind:
        return size[0] + 2 * border[1], size[1] + 2 * border[0]
    if (crop := step.get("crop_size")) and "absolute" in step.get("crop_type", "absolute"):
        limits = (crop[1], crop[1] if step.get("crop_type") == "absolute_range" else crop[0])
        return size_after_crop(limits, None if "Pad" in kind else size)
    if "Pad" in kind and (padded := step.get("size")):
        return padded[1], padded[0]
    return (max(size),) * 2 if size and step.get("pad_to_square") else None
