"""Making what a project's mapper takes: detectron2's dataset dict, and the files that it names."""

import copy
import os
import sys
from typing import Any

from PIL import Image

from d2flops.data.dataset import ImageInfo, Size
from d2flops.data.targets import Targets
from d2flops.families.subject import LabelRanges

_GREY = (128, 128, 128)
_XYWH_ABS = 1  # detectron2's `BoxMode`


def blank_file(folder: str, size: Size) -> str:
    """The path of a grey image of this size. Workers share the folder, so each has its own."""
    path = os.path.join(folder, f"{os.getpid()}-{size[0]}x{size[1]}.jpg")
    if not os.path.exists(path):
        Image.new("RGB", size[::-1], _GREY).save(path)
    return path


def saved_file(folder: str, image: Image.Image, name: str) -> str:
    image.save(path := os.path.join(folder, f"{os.getpid()}-{name}.png"), compress_level=1)
    return path


def registered(info: ImageInfo, file_name: str, size: Size) -> dict[str, Any]:
    """A copy of a registered dataset's own dict, with every key that the project put there."""
    dataset_dict = copy.deepcopy(info.dataset_dict or {})
    if file_name != info.path:  # the label images are missing too
        gone = [key for key in dataset_dict if key.endswith("_file_name")]
        dataset_dict = {k: v for k, v in dataset_dict.items() if k not in gone or os.path.exists(v)}
    return dataset_dict | {"file_name": file_name, "height": size[0], "width": size[1]}


def made_up(
    identifier: Any, file_name: str, targets: Targets, ranges: LabelRanges
) -> dict[str, Any]:
    """The dict that `load_coco_json` would give. An object with no outline gets its box as one."""
    structures = sys.modules.get("detectron2.structures")
    box_mode = structures.BoxMode(_XYWH_ABS) if structures else _XYWH_ABS
    keypoints = targets.keypoints(ranges.keypoints).flatten(1) if ranges.keypoints else None
    annotations = []
    for index, (obj, outline) in enumerate(zip(targets.objects, targets.outlines(), strict=True)):
        left, top, right, bottom = obj.box
        annotation = {
            "bbox": [left, top, right - left, bottom - top],
            "bbox_mode": box_mode,
            "category_id": obj.label % ranges.classes if ranges.classes else obj.label,
            "segmentation": outline,
            "iscrowd": 0,
        }
        if points := obj.keypoints if keypoints is None else keypoints[index].tolist():
            annotation["keypoints"] = points
        annotations.append(annotation)
    height, width = targets.size
    described = {"file_name": file_name, "height": height, "width": width, "image_id": identifier}
    return described | {"annotations": annotations}
