"""The shortcuts that capacity mode may take for a model of mmdetection's own, unchanged code.

Such a model is called stock. We know what its cost depends on, so fewer runs are needed.
"""

import hashlib
import sys
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from d2flops.families.stock import Library

_STOCK = Library("mmdet", "mmcv", "mmengine")
# Research on mmdetection is often done by editing it, so a class's package proves nothing. This is
# the digest of release 3.3.0's models and structures, on which the shortcuts were checked.
_RELEASE = "09667ab10d6ded46"
# Nothing caps how many boxes pass their filters. Only the check of capacity's bound reports that.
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


class Shortcuts(NamedTuple):
    """What is known of a model's cost. The defaults allow no shortcut."""

    #: In inference, no values can cost more than capacity mode counts.
    capacity_is_a_bound: bool = False
    #: The size before padding is used only to clip and rescale boxes.
    sees_only_the_padded_size: bool = False
    #: As in a DETR, a mask of the padding is resized, if there is any padding.
    masks_the_padding: bool = False


def shortcuts_for(model: nn.Module) -> Shortcuts:
    if not (_is_the_release() and _STOCK.made_all_of(model)):
        return Shortcuts()
    classes = {base.__name__ for cls in set(map(type, model.modules())) for base in cls.__mro__}
    return Shortcuts(
        capacity_is_a_bound=classes.isdisjoint(_OPEN_FILTERS),
        sees_only_the_padded_size=classes.isdisjoint(_SEGMENTERS),
        masks_the_padding="DetectionTransformer" in classes,
    )


def skip_mask_resampling(model: nn.Module) -> None:
    """Keep stock mask heads from pasting masks into the image, and from cropping their targets.

    Neither has any MACs, and both read the boxes' corners, which capacity mode does not know.
    All of the model must be stock, apart from its backbone and its neck.
    """
    from mmdet.models.roi_heads import FCNMaskHead

    rest = (child for name, child in model.named_children() if name not in ("backbone", "neck"))
    if not (_is_the_release() and _STOCK.made(model) and _STOCK.made_all_of(nn.ModuleList(rest))):
        return
    for head in model.modules():
        if isinstance(head, FCNMaskHead):
            vars(head).update(_predict_by_feat_single=_blank_masks, get_targets=_blank_targets)


def _blank_masks(bboxes: torch.Tensor, img_meta: dict[str, Any], **_: Any) -> torch.Tensor:
    return bboxes.new_zeros((len(bboxes), *img_meta["ori_shape"][:2]), dtype=torch.bool)


def _blank_targets(sampling_results: Any, batch_gt_instances: Any, rcnn_train_cfg: Any) -> Any:
    boxes, side = [result.pos_priors for result in sampling_results], rcnn_train_cfg.mask_size
    sides = (side, side) if isinstance(side, int) else side
    return boxes[0].new_zeros((sum(map(len, boxes)), *sides))
