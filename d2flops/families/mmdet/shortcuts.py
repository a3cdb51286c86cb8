"""Which shortcuts are safe for a model that is made of mmdetection's own, unchanged code."""

import hashlib
import sys
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from d2flops.families.stock import Library

_STOCK = Library("mmdet", "mmcv", "mmengine")
# Research on mmdetection is often done by editing it, so a class's package proves nothing. This is
# the digest of release 3.3.0's models and structures, on which the shortcuts were checked.
_RELEASE = "09667ab10d6ded46"
# Nothing caps what they filter before counted work, and only the trials say so in the report.
_OPEN_FILTERS = ("GuidedAnchorHead", "SOLOHead")
# They resize masks to the image's original size, which the fvcore metric prices.
_SEGMENTERS = (
    "SingleStageInstanceSegmentor",
    "TwoStagePanopticSegmentor",
    "MaskFormer",
    "RTMDetInsHead",
)


@cache
def _is_the_release() -> bool:
    digest, package = hashlib.sha256(), Path(sys.modules["mmdet"].__path__[0])
    for folder in ("models", "structures"):
        for file in sorted((package / folder).rglob("*.py"), key=lambda file: file.parts):
            digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest().startswith(_RELEASE)


def _has_a(model: nn.Module, *class_names: str) -> bool:
    classes = set(map(type, model.modules()))
    return any(base.__name__ in class_names for cls in classes for base in cls.__mro__)


def is_stock(model: nn.Module) -> bool:
    return _is_the_release() and _STOCK.made_all_of(model)


def needs_trials(stock_model: nn.Module) -> bool:
    return _has_a(stock_model, *_OPEN_FILTERS)


def sees_the_original_size(stock_model: nn.Module) -> bool:
    return _has_a(stock_model, *_SEGMENTERS)


def sees_the_padding(stock_model: nn.Module) -> bool:
    """A DETR resizes a mask of the padding, if there is any."""
    return _has_a(stock_model, "DetectionTransformer")


def has_stock_heads(model: nn.Module) -> bool:
    """Whatever its backbone and its neck are."""
    rest = (child for name, child in model.named_children() if name not in ("backbone", "neck"))
    return _is_the_release() and _STOCK.made(model) and _STOCK.made_all_of(nn.ModuleList(rest))


def skip_mask_resampling(model: nn.Module) -> None:
    """For capacity mode and stock heads: pasting masks into the image, and cropping their targets.

    Neither holds a contraction, and both read the boxes' corners, which are unknown.
    """
    from mmdet.models.roi_heads import FCNMaskHead

    for head in model.modules():
        if isinstance(head, FCNMaskHead):
            vars(head).update(_predict_by_feat_single=_blank_masks, get_targets=_blank_targets)


def _blank_masks(bboxes: torch.Tensor, img_meta: dict[str, Any], **_: Any) -> torch.Tensor:
    return bboxes.new_zeros((len(bboxes), *img_meta["ori_shape"][:2]), dtype=torch.bool)


def _blank_targets(sampling_results: Any, batch_gt_instances: Any, rcnn_train_cfg: Any) -> Any:
    boxes, side = [result.pos_priors for result in sampling_results], rcnn_train_cfg.mask_size
    sides = (side, side) if isinstance(side, int) else side
    return boxes[0].new_zeros((sum(map(len, boxes)), *sides))
