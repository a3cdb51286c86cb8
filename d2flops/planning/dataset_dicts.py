"""An image as a mapper takes it: detectron2's dataset dict, whose file must exist."""

import copy
import os
import sys
from pathlib import Path
from typing import Any

from PIL import Image

from d2flops.data.dataset import ImageInfo, Size
from d2flops.data.targets import Targets
from d2flops.families.subject import LabelRanges

_GREY = (128, 128, 128)
_XYWH_ABS = 1  # detectron2's `BoxMode`


class ImageFiles:
    """Writes the images that have no file of their own into a temporary folder."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def blank(self, size: Size) -> str:
        path = self._path(f"{size[0]}x{size[1]}.jpg")
        if not path.exists():
            Image.new("RGB", size[::-1], _GREY).save(path)
        return str(path)

    def saved(self, image: Image.Image, name: str) -> str:
        image.save(path := self._path(f"{name}.png"), compress_level=1)
        return str(path)

    def _path(self, name: str) -> Path:
        return self._folder / f"{os.getpid()}-{name}"  # workers share the folder


def registered_record(info: ImageInfo, file_name: str, size: Size) -> dict[str, Any]:
    """The dataset's own, with every key that the project put there."""
    record = copy.deepcopy(info.record or {})
    if file_name != info.path:  # the label images are missing too
        gone = [key for key in record if key.endswith("_file_name")]
        record = {k: v for k, v in record.items() if k not in gone or os.path.exists(v)}
    return record | {"file_name": file_name, "height": size[0], "width": size[1]}


def made_record(
    identifier: Any, file_name: str, targets: Targets, ranges: LabelRanges
) -> dict[str, Any]:
    """As `load_coco_json` would have it. A box stands in for a missing outline."""
    structures = sys.modules.get("detectron2.structures")
    box_mode = structures.BoxMode(_XYWH_ABS) if structures else _XYWH_ABS
    keypoints = targets.keypoints(ranges.keypoints).flatten(1) if ranges.keypoints else None
    annotations = []
    for at, obj in enumerate(targets.objects):
        left, top, right, bottom = obj.box
        annotation = {
            "bbox": [left, top, right - left, bottom - top],
            "bbox_mode": box_mode,
            "category_id": obj.label % ranges.classes if ranges.classes else obj.label,
            "segmentation": obj.polygons or [[left, top, right, top, right, bottom, left, bottom]],
            "iscrowd": 0,
        }
        if points := obj.keypoints if keypoints is None else keypoints[at].tolist():
            annotation["keypoints"] = points
        annotations.append(annotation)
    height, width = targets.size
    described = {"file_name": file_name, "height": height, "width": width, "image_id": identifier}
    return described | {"annotations": annotations}
