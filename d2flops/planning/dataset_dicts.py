"""Making what a project's mapper takes: detectron2's dataset dict, and the files that it names."""

import copy
import os
import sys
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from d2flops.data.dataset import ImageInfo, Size
from d2flops.data.targets import Targets
from d2flops.families.subject import LabelRanges

_GREY = (128, 128, 128)
_MOST_IN_A_BYTE = 255  # and the value 255 means ignore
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


def with_label_images(
    dataset_dict: dict[str, Any], targets: Targets, classes: int, folder: str, name: str
) -> dict[str, Any]:
    """Add the keys of a semantic and of a panoptic dataset, and write the images that they name."""
    labels = Image.fromarray(targets.label_map(min(classes, _MOST_IN_A_BYTE)).byte().numpy())
    numbered = [replace(obj, label=n) for n, obj in enumerate(targets.objects, start=1)]
    ids = Targets(targets.size, numbered).label_map(len(numbered) + 1).numpy()
    colours = np.dstack([ids, ids >> 8, ids >> 16]).astype(np.uint8)
    segments = [
        {"id": number, "category_id": label, "iscrowd": 0, "isthing": True}
        for number, label in enumerate(targets.labels(classes).tolist(), start=1)
    ]
    return dataset_dict | {
        "sem_seg_file_name": saved_file(folder, labels, f"{name}-labels"),
        "pan_seg_file_name": saved_file(folder, Image.fromarray(colours), f"{name}-segments"),
        "segments_info": segments,
    }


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
