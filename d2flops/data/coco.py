"""COCO's JSON, as COCO, LVIS, COCO panoptic, Roboflow, CVAT, Label Studio and labelme write it.

Nearly all of such a file is annotations, which as Python objects take six times its size. So they
stay text, and only one image's are parsed at a time.
"""

import json
import re
from collections import defaultdict
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw

from d2flops.data.dataset import Annotation, Dataset, ImageInfo
from d2flops.data.fields import category_names, finite, id_order, stated_size
from d2flops.data.finding import ImageFinder
from d2flops.data.parsers import OtherFormat, skim_json
from d2flops.errors import InputError
from d2flops.files import parse_json
from d2flops.results.method import DataKind, DataSource

_TRIED_BEFORE_GIVING_UP = 200
_NULL = Raw(b"null")
_NOTHING = re.compile(rb"null|[\[{]\s*[\]}]")


class _ImagesPart(msgspec.Struct):
    """What the sizes and the category names need of a file."""

    images: Raw = _NULL
    annotations: Raw = _NULL
    categories: Raw = _NULL


class _ObjectsPart(msgspec.Struct):
    """What the objects need of it."""

    annotations: list[Raw]
    categories: Raw = _NULL


class _Ids(msgspec.Struct):
    """What it takes to file an annotation."""

    image_id: Any = None
    category_id: Any = 0
    segments_info: "list[_Ids] | None" = None


def read_coco(path: Path, image_root: Path | None, wants_targets: bool = False) -> Dataset:
    entries, has_annotations, categories = _image_entries(path)
    ordered = sorted(
        ((id_order(entry.get("id", at)), entry) for at, entry in enumerate(entries)),
        key=lambda pair: pair[0],
    )
    names = [_file_name(entry) for _, entry in ordered]
    finder = ImageFinder([image_root] if image_root else _usual_folders(path))
    spread = names[:: max(1, len(names) // _TRIED_BEFORE_GIVING_UP)]
    has_pixels = any(map(finder.find, names[:_TRIED_BEFORE_GIVING_UP] + spread))
    if image_root and not has_pixels:
        raise InputError(f"{image_root} holds none of the images in {path}, such as {names[0]}.")
    annotations = _Annotations(path, ids_differ=len({key for key, _ in ordered}) == len(ordered))
    images = [
        ImageInfo(
            name,
            stated_size(entry, f"Image {name} in {path}"),
            finder.find(name) if has_pixels else None,
            partial(annotations.objects, key) if has_annotations else None,
            identifier=entry.get("id"),
        )
        for name, (key, entry) in zip(names, ordered, strict=True)
    ]
    if wants_targets and has_annotations:
        # Now, so that forked workers share it. An error can wait for a model that takes targets.
        with suppress(InputError):
            _ = annotations.index
    source = DataSource(DataKind.PATH, str(path), sizes_only=not has_pixels)
    return Dataset(source, images, has_pixels, read_categories=partial(_names, categories, path))


def _categories(text: bytes, path: Path) -> dict[Any, dict[str, Any]]:
    """By id, in the order of their labels."""
    listed = parse_json(text, path)
    return {
        id_order(category["id"]): category
        for category in (listed if isinstance(listed, list) else [])
        if isinstance(category, dict) and "id" in category
    }


def _names(text: bytes, path: Path) -> list[str]:
    return category_names(category.get("name") for category in _categories(text, path).values())


def _image_entries(path: Path) -> tuple[list[dict[str, Any]], bool, bytes]:
    """And whether there are annotations, and the text of the categories."""
    part = skim_json(path, _ImagesPart) or _ImagesPart()
    text, has_annotations = bytes(part.images), not _NOTHING.match(part.annotations)
    categories = bytes(part.categories)
    del part  # which holds the whole file
    entries = parse_json(text, path)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise OtherFormat(f'{path} is not in COCO format, with a list of objects under "images".')
    if not entries:
        raise InputError(f"{path} lists no images. Choose a dataset that has some.")
    return entries, has_annotations, categories


def _file_name(entry: dict[str, Any]) -> str:
    """LVIS names an image by its address, which ends in COCO's folder and file."""
    name, url = entry.get("file_name"), entry.get("coco_url")
    if url and (not name or "neg_category_ids" in entry):  # LVIS 0.5 has COCO 2014's file names
        return "/".join(str(url).split("/")[-2:])
    return str(name or f"with id {entry.get('id')}")


def _usual_folders(path: Path) -> list[Path]:
    here, split = path.absolute().parent, Path(path.name.removesuffix(".gz")).stem.split("_")[-1]
    beside = [".", "images", "data", "JPEGImages", split]
    above = [split, f"images/{split}", "images", ".", "coco"]
    return [here / name for name in beside] + [here.parent / name for name in above]


class _Annotations:
    """A file's annotations, filed by image when they are first needed."""

    def __init__(self, path: Path, ids_differ: bool) -> None:
        self._path, self._ids_differ = path, ids_differ

    @cached_property
    def index(self) -> tuple[dict[Any, list[Raw]], dict[Any, int], set[Any]]:
        """Each image's annotations, each category's label, and the categories that are stuff."""
        if not self._ids_differ:
            raise InputError(
                f"Images in {self._path} share an id, so their annotations are ambiguous."
            )
        if (part := skim_json(self._path, _ObjectsPart)) is None:
            raise InputError(f'{self._path} needs a list under "annotations".')
        by_image, used = defaultdict(list), set()
        for text in part.annotations:
            ids = self._ids_in(text)
            by_image[id_order(ids.image_id)].append(text)
            used.update([id_order(one.category_id) for one in ids.segments_info or [ids]])
        categories = _categories(bytes(part.categories), self._path)
        in_order = [*categories, *sorted(used - categories.keys())]
        stuff = {key for key, category in categories.items() if not _is_set(category, "isthing", 1)}
        return by_image, {key: label for label, key in enumerate(in_order)}, stuff

    def objects(self, image: Any) -> list[Annotation]:
        by_image, labels, stuff = self.index
        objects = []
        for text in by_image.get(image, ()):
            try:
                annotation = json.loads(bytes(text))
                segments = annotation.get("segments_info")
                for one in segments or [annotation]:
                    category = id_order(one.get("category_id", 0))
                    is_stuff = segments and category in stuff
                    if one.get("bbox") and not (is_stuff or _is_set(one, "iscrowd", 0)):
                        left, top, width, height = map(finite, one["bbox"][:4])
                        box = (left, top, left + width, top + height)
                        objects.append(annotation_of(one, box, labels[category]))
            except (KeyError, TypeError, ValueError, OverflowError) as error:
                raise self._malformed(text) from error
        return objects

    def _ids_in(self, text: Raw) -> _Ids:
        try:
            try:
                ids = msgspec.json.decode(text, type=_Ids)
            except msgspec.DecodeError:  # such as NaN, which only Python's own parser reads
                ids = msgspec.convert(json.loads(bytes(text)), _Ids)
        except (msgspec.ValidationError, ValueError) as error:
            raise self._malformed(text) from error
        if ids.image_id is None:
            raise self._malformed(text)
        return ids

    def _malformed(self, text: Raw) -> InputError:
        return InputError(
            f"{self._path} has a malformed annotation: {' '.join(str(text, 'utf-8').split()):.120}"
            ". Each needs an image_id and a bbox of four numbers."
        )


def _is_set(entry: dict[str, Any], key: str, default: int) -> bool:
    return str(entry.get(key, default)).lower() in ("1", "1.0", "true")


def annotation_of(annotation: dict[str, Any], box: Any, label: int) -> Annotation:
    """A run-length mask is left out, and then the box stands in for it."""
    outlines = annotation.get("segmentation")
    outlines = outlines if isinstance(outlines, list) else []
    polygons = [list(map(finite, p)) for p in outlines if hasattr(p, "__len__") and len(p) >= 6]
    return Annotation(box, label, polygons, list(map(finite, annotation.get("keypoints", ()))))
