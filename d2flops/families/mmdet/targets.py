"""Making a `DetDataSample`, which tells a detector an image's sizes and its ground truth."""

from typing import Any

import numpy as np
from torch import nn

from d2flops.data.dataset import Annotation
from d2flops.data.targets import Targets
from d2flops.families.mmdet.preprocessing import Prepared
from d2flops.families.subject import LabelRanges


def label_ranges_of(model: nn.Module) -> LabelRanges:
    """Count the classes by the heads' attributes. Panoptic labels are objects first, then stuff.

    An RPN is left out: it has one class, and makes its own labels.
    """
    modules = [module for name, module in model.named_modules() if "rpn_head" not in name]

    def stated(attribute: str) -> list[int]:
        counts = (getattr(module, attribute, None) for module in modules)
        return [count for count in counts if isinstance(count, int) and count > 0]

    classes = min(stated("num_things_classes") or stated("num_classes"), default=1)
    stuff = min(stated("num_stuff_classes"), default=0)
    segments = stuff or any(name.endswith("semantic_head") for name, _ in model.named_modules())
    return LabelRanges(classes, pixel_classes=classes + stuff if segments else 0)


def data_sample(prepared: Prepared) -> Any:
    """A `DetDataSample` with no ground truth."""
    from mmdet.structures import DetDataSample

    # A detector's data preprocessor corrects these two if it pads.
    unpadded = {"batch_input_shape": prepared.size, "pad_shape": prepared.size}
    return DetDataSample(metainfo={"img_id": 0, "img_path": None} | unpadded | prepared.metainfo)


def set_ground_truth(sample: Any, targets: Targets, ranges: LabelRanges, has_masks: bool) -> None:
    """Add the objects, and always a label map, which a loss that needs none ignores."""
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
    if max(ranges) < 255:  # as in a label image; torch cannot interpolate int64 for a loss
        label_map = label_map.byte()
    sample.gt_sem_seg = PixelData(sem_seg=label_map[None])


def _within_the_padding(targets: Targets, metainfo: dict[str, Any]) -> Targets:
    """Move objects that are scaled to the whole tensor onto the part that the image fills."""
    across, down = metainfo.get("scale_factor", (1, 1))[:2]
    height, width = metainfo["ori_shape"][:2]
    content = (round(height * down), round(width * across))
    if content == targets.size or any(np.greater(content, targets.size)):
        return targets
    top, _, left, _ = map(float, metainfo.get("border", (0, 0, 0, 0)))

    def shifted(points: Any) -> list[float]:
        return (np.reshape(points, (-1, 2)) + (left, top)).ravel().tolist()

    objects = []
    for obj in Targets.scaled(targets.objects, targets.size, content).objects:
        x0, y0, x1, y1 = shifted(obj.box)
        objects.append(Annotation((x0, y0, x1, y1), obj.label, list(map(shifted, obj.polygons))))
    return Targets(targets.size, objects)
