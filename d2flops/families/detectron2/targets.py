"""Ground truth in detectron2's structures. `modules` is always the model's modules, by name."""

from typing import Any

from torch import nn

from d2flops.data.targets import Targets
from d2flops.families.detectron2.config import Config
from d2flops.families.subject import LabelRanges

# A tiny polygon. None takes tensor memory, and a large one is slow to draw into a made-up box.
_SPECK = [1.0, 1.0, 1.1, 1.0, 1.0, 1.1]


def label_ranges_of(modules: dict[str, nn.Module]) -> LabelRanges:
    """Read from the attributes that detectron2's heads have, and that projects copy."""
    stated = (getattr(module, "num_classes", None) for module in modules.values())
    classes = min((count for count in stated if isinstance(count, int)), default=1)
    keypoints = getattr(modules.get("roi_heads.keypoint_head"), "num_keypoints", 0)
    pixel_classes = getattr(modules.get("sem_seg_head.predictor"), "out_channels", 1)
    return LabelRanges(classes, keypoints, pixel_classes if "sem_seg_head" in modules else 0)


def instances_of(targets: Targets, modules: dict[str, nn.Module], ranges: LabelRanges) -> Any:
    """An `Instances` with the classes, boxes and keypoints that the model takes, and no masks."""
    from detectron2 import structures

    instances = structures.Instances(targets.size)
    instances.gt_classes = targets.labels(ranges.classes)
    if any(getattr(module, "box_dim", 4) == 5 for module in modules.values()):
        upright = nn.functional.pad(targets.centred_boxes(), (0, 1))
        instances.gt_boxes = structures.RotatedBoxes(upright)
    else:
        instances.gt_boxes = structures.Boxes(targets.boxes())
    if ranges.keypoints:
        instances.gt_keypoints = structures.Keypoints(targets.keypoints(ranges.keypoints))
    return instances


def masks_of(targets: Targets, modules: dict[str, nn.Module], config: Config) -> Any:
    """Bitmaps for a count. Memory and time need the form that training uses, which may be None."""
    from detectron2.modeling import BaseMaskRCNNHead
    from detectron2.structures import BitMasks, PolygonMasks

    if targets.purpose == "count":
        return BitMasks(targets.masks())
    head = modules.get("roi_heads.mask_head")
    if isinstance(head, BaseMaskRCNNHead) and config.has_polygon_masks:
        is_timed = targets.purpose == "time"
        return PolygonMasks(targets.outlines() if is_timed else [[_SPECK]] * len(targets.objects))
    has_masks = config.has_masks or any("mask" in name for name in modules)
    return BitMasks(targets.masks()) if has_masks else None
