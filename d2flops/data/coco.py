"""COCO JSON files, as COCO, Roboflow, CVAT, Label Studio and labelme write them."""

import math
import os
import re
from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from d2flops.data.pictures import Dataset, Picture, Size, Thing, check_size
from d2flops.errors import InputError
from d2flops.files import read_json

_TRIED_BEFORE_GIVING_UP = 200


def id_order(identifier: Any) -> tuple[Any, ...]:
    """7, 7.0 and "7" are one id. In names, runs of digits sort as numbers."""
    if type(identifier) is int:
        return "", identifier, ""
    text = re.sub(r"^(\d+)\.0*$", r"\1", str(identifier).strip())
    parts = re.split(r"([0-9]{1,18})", text)
    return tuple(int(part) if at % 2 else part for at, part in enumerate(parts))


class _ImageFinder:
    """Finds the files that a JSON names, in the folders where exports put them."""

    def __init__(self, annotations: Path, images: Path | None) -> None:
        here, split = annotations.absolute().parent, annotations.stem.rpartition("_")[2]
        above = here.parent
        beside = [here, here / "images", here / "data", here / "JPEGImages", here / split]
        layouts = [above / split, above / "images" / split, above / "images", above]
        self._roots = [
            str(root) for root in ([images] if images else beside + layouts) if root.is_dir()
        ]
        self._listing = cache(_listing)

    def find(self, file_name: str) -> str | None:
        """The longest tail of the name that exists: exports keep paths of other machines."""
        name = file_name.strip().replace("\\", "/")
        if os.path.isabs(name) and os.path.isfile(name):
            return name
        parts = [part for part in name.split("/") if part]
        for start in range(len(parts)):
            for root in self._roots:
                folder = os.path.join(root, *parts[start:-1])
                files = self._listing(folder)
                for spelling in (parts[-1], parts[-1].lower(), unquote(parts[-1])):
                    if spelling in files:
                        return os.path.join(folder, files[spelling])
        return None


def _listing(folder: str) -> dict[str, str]:
    """A folder's names, also in lower case: Windows does not tell them apart."""
    try:
        names = os.listdir(folder)
    except (OSError, ValueError):
        return {}
    return {name.lower(): name for name in names} | {name: name for name in names}


def stated_size(entry: dict[str, Any], name: str) -> Size | None:
    height, width = entry.get("height"), entry.get("width")
    if height in (None, "", 0) or width in (None, "", 0):
        return None
    return check_size((_side(height, "height", name), _side(width, "width", name)), name)


def _side(value: Any, key: str, name: str) -> int:
    try:
        if not isinstance(value, bool) and float(value).is_integer() and float(value) > 0:
            return int(float(value))
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{name} has {key} {value!r:.40}. It must be a whole number of pixels.")


def read_coco(path: Path, images: Path | None) -> Dataset:
    content = read_json(path)
    entries = content.get("images") if isinstance(content, dict) else None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(
            f'{path} is not in COCO format: it needs a list of objects under "images".'
        )
    if not entries:
        raise InputError(f"{path} lists no images. Choose a dataset that has some.")
    ordered = sorted(
        ((id_order(entry.get("id", at)), entry) for at, entry in enumerate(entries)),
        key=lambda pair: pair[0],
    )
    names = [str(entry.get("file_name") or f"with id {entry.get('id')}") for _, entry in ordered]
    finder = _ImageFinder(path, images)
    spread = names[:: max(1, len(names) // _TRIED_BEFORE_GIVING_UP)]
    has_pixels = any(map(finder.find, names[:_TRIED_BEFORE_GIVING_UP] + spread))
    if images and not has_pixels:
        raise InputError(f"{images} holds none of the images in {path}, such as {names[0]}.")
    things = cache(partial(_things_by_image, content, path))
    pictures = [
        Picture(
            name,
            stated_size(entry, f"Image {name} in {path}"),
            finder.find(name) if has_pixels else None,
            partial(lambda key: things()[key], key) if content.get("annotations") else None,
        )
        for name, (key, entry) in zip(names, ordered, strict=True)
    ]
    return Dataset(str(path) + ("" if has_pixels else " (sizes only)"), pictures, has_pixels)


def _things_by_image(content: dict[str, Any], path: Path) -> dict[Any, list[Thing]]:
    ids = [id_order(entry.get("id", at)) for at, entry in enumerate(content["images"])]
    if len(set(ids)) < len(ids):
        raise InputError(f"Images in {path} share an id, so their annotations are ambiguous.")
    things: defaultdict[Any, list[Thing]] = defaultdict(list)
    annotation = None
    try:
        categories = [id_order(c.get("category_id", 0)) for c in content["annotations"]]
        labels = {category: label for label, category in enumerate(sorted(set(categories)))}
        for annotation, category in zip(content["annotations"], categories, strict=True):
            if str(annotation.get("iscrowd", 0)).lower() not in ("1", "true") and annotation.get(
                "bbox"
            ):
                left, top, width, height = map(_finite, annotation["bbox"][:4])
                box = (left, top, left + width, top + height)
                things[id_order(annotation["image_id"])].append(
                    thing_of(annotation, box, labels[category])
                )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{path} has a malformed annotation: {annotation!r:.120}. "
            "Each needs an image_id and a bbox of four numbers."
        ) from error
    return things


def _finite(value: Any) -> float:
    if not math.isfinite(float(value)):
        raise ValueError(value)
    return float(value)


def thing_of(annotation: dict[str, Any], box: Any, label: int) -> Thing:
    """A run-length mask is left out, and then the box stands in for it."""
    outlines = annotation.get("segmentation")
    outlines = outlines if isinstance(outlines, list) else []
    polygons = [list(map(_finite, p)) for p in outlines if hasattr(p, "__len__") and len(p) >= 6]
    return Thing(box, label, polygons, list(map(_finite, annotation.get("keypoints", ()))))
