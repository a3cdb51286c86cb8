"""What a detector is told of an image beside its pixels: its sizes, and its ground truth."""

import re
from typing import Any

import numpy as np
from torch import nn

from d2flops.data.dataset import Annotation
from d2flops.data.targets import Targets
from d2flops.families.mmdet.preprocessing import Prepared
from d2flops.families.subject import LabelRanges


def label_ranges_of(model: nn.Module) -> LabelRanges:
    """An RPN has one class, and makes its own labels. A panoptic head's are things, then stuff."""
    modules = [module for name, module in model.named_modules() if "rpn_head" not in name]

    def stated(attribute: str) -> list[int]:
        counts = (getattr(module, attribute, None) for module in modules)
        return [count for count in counts if isinstance(count, int) and count > 0]

    classes = min(stated("num_things_classes") or stated("num_classes"), default=1)
    stuff = min(stated("num_stuff_classes"), default=0)
    segments = stuff or any(name.endswith("semantic_head") for name, _ in model.named_modules())
    return LabelRanges(classes, pixel_classes=classes + stuff if segments else 0)


def trains_on_masks(model: nn.Module, cfg: Any) -> bool:
    """By its modules' names, or by its training pipeline. Some assigners change if they get any."""
    has_a_head = any(re.search("mask|panoptic", name) for name, _ in model.named_modules())
    return has_a_head or "'with_mask': True" in repr(cfg and cfg.get("train_dataloader"))


def data_sample(prepared: Prepared) -> Any:
    from mmdet.structures import DetDataSample

    # A detector's data preprocessor corrects these two if it pads.
    unpadded = {"batch_input_shape": prepared.size, "pad_shape": prepared.size}
    return DetDataSample(metainfo={"img_id": 0, "img_path": None} | unpadded | prepared.facts)


def add_ground_truth(sample: Any, targets: Targets, ranges: LabelRanges, has_masks: bool) -> None:
    """A label map is always there, since a loss that does not want one never looks for it."""
    from mmdet.structures.bbox import HorizontalBoxes
    from mmdet.structures.mask import BitmapMasks
    from mmengine.structures import InstanceData, PixelData

    targets = _within_the_padding(targets, sample.metainfo)
    masks, labels = targets.masks(), targets.labels(ranges.classes)
    sample.gt_instances = InstanceData(bboxes=HorizontalBoxes(targets.boxes()), labels=labels)
    if has_masks:
        sample.gt_instances.masks = BitmapMasks(masks.byte().numpy(), *targets.size)
    sample.ignored_instances = sample.gt_instances[:0]
    label_map = targets.label_map(ranges.classes)
    if ranges.pixel_classes > ranges.classes:  # the background is the first class of stuff
        label_map[~masks.any(0)] = ranges.classes
    sample.gt_sem_seg = PixelData(
        sem_seg=label_map[None].byte() if _fits_a_byte(ranges) else label_map[None]
    )


def _fits_a_byte(ranges: LabelRanges) -> bool:
    """Label images have 8 bits, and some losses interpolate them, which torch cannot do in 64."""
    return max(ranges) < 255


def _within_the_padding(targets: Targets, facts: dict[str, Any]) -> Targets:
    """The objects come stretched over the whole tensor, of which the image may fill only part."""
    across, down = facts.get("scale_factor", (1, 1))[:2]
    height, width = facts["ori_shape"][:2]
    content = (round(height * down), round(width * across))
    if content == targets.size or any(np.greater(content, targets.size)):
        return targets
    top, _, left, _ = map(float, facts.get("border", (0, 0, 0, 0)))

    def shifted(points: Any) -> list[float]:
        return (np.reshape(points, (-1, 2)) + (left, top)).ravel().tolist()

    objects = []
    for obj in Targets.scaled(targets.objects, targets.size, content).objects:
        x0, y0, x1, y1 = shifted(obj.box)
        objects.append(Annotation((x0, y0, x1, y1), obj.label, list(map(shifted, obj.polygons))))
    return Targets(targets.size, objects)
