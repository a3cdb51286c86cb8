"""Reading the JSON of COCO, LVIS, COCO panoptic, Roboflow, CVAT, Label Studio and labelme.

Nearly all of such a file is annotations, which as Python objects take six times its size. So they
stay text (`msgspec.Raw`), and only one image's are parsed at a time.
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

from d2flops.data.dataset import Annotation, Dataset, ImageInfo, dataset_at
from d2flops.data.fields import category_names, finite, id_order, stated_size
from d2flops.data.finding import ImageFinder
from d2flops.data.parsers import OtherFormat, split_json
from d2flops.errors import InputError
from d2flops.files import parse_json, reading

# If the first so many images are missing, and as many from all over the list, so are the rest.
_IMAGES_TO_TRY = 200
_EMPTY = re.compile(rb"null|[\[{]\s*[\]}]")


class _AnnotationTexts(msgspec.Struct):
    """A COCO file, split into the text of each annotation."""

    annotations: list[Raw]


class _Ids(msgspec.Struct):
    """The fields of an annotation that say which image and categories it belongs to."""

    image_id: Any = None
    category_id: Any = 0
    segments_info: "list[_Ids] | None" = None


def read_coco(path: Path, image_root: Path | None, wants_targets: bool = False) -> Dataset:
    """Reads the images in id order. Their files are in `image_root`, or else near the JSON."""
    listed, has_annotations, category_text = _read_sections(path)
    keys = [id_order(fields.get("id", index)) for index, fields in enumerate(listed)]
    ordered = sorted(zip(keys, listed, strict=True), key=lambda pair: pair[0])
    names = [_file_name(fields) for _, fields in ordered]
    finder = ImageFinder([image_root] if image_root else _usual_folders(path))
    spread = names[:: max(1, len(names) // _IMAGES_TO_TRY)]
    has_files = any(map(finder.find, names[:_IMAGES_TO_TRY] + spread))
    annotations = _Annotations(path, category_text, ids_differ=len(set(keys)) == len(keys))
    images = [
        ImageInfo(
            name,
            stated_size(fields, f"Image {name} in {path}"),
            finder.find(name) if has_files else None,
            partial(annotations.objects, key) if has_annotations else None,
            identifier=fields.get("id"),
        )
        for name, (key, fields) in zip(names, ordered, strict=True)
    ]
    dataset = dataset_at(path, images, image_root)
    dataset.read_categories = annotations.category_names
    if wants_targets and has_annotations:
        # Index now, so that forked workers share it. An error can wait until targets are used.
        with suppress(InputError):
            _ = annotations.index
    return dataset


def _read_sections(path: Path) -> tuple[list[dict[str, Any]], bool, bytes]:
    """Returns the "images" list, whether there are annotations, and the text of "categories"."""
    sections = split_json(path, dict[str, Raw]) or {}
    has_annotations = not _EMPTY.match(sections.get("annotations", b"null"))
    image_text = bytes(sections.get("images", b"null"))
    category_text = bytes(sections.get("categories", b"null"))
    del sections  # which holds the whole file
    listed = parse_json(image_text, path)
    if not isinstance(listed, list) or not all(isinstance(fields, dict) for fields in listed):
        raise OtherFormat(f'{path} is not in COCO format, with a list of objects under "images".')
    if not listed:
        raise InputError(f"{path} lists no images. Choose a dataset that has some.")
    return listed, has_annotations, category_text


def _file_name(fields: dict[str, Any]) -> str:
    """Returns an image's file name. LVIS has only a URL, which ends in COCO's folder and file."""
    name, url = fields.get("file_name"), fields.get("coco_url")
    if url and (not name or "neg_category_ids" in fields):  # LVIS 0.5 has COCO 2014's file names
        return "/".join(str(url).split("/")[-2:])
    return str(name or f"with id {fields.get('id')}")


def _usual_folders(path: Path) -> list[Path]:
    here, split = path.absolute().parent, Path(path.name.removesuffix(".gz")).stem.split("_")[-1]
    beside = [".", "images", "data", "JPEGImages", split]
    above = [split, f"images/{split}", "images", ".", "coco"]
    return [here / name for name in beside] + [here.parent / name for name in above]


class _Annotations:
    """A COCO file's categories and annotations, which are read when they are first needed."""

    def __init__(self, path: Path, category_text: bytes, ids_differ: bool) -> None:
        self._path, self._category_text, self._ids_differ = path, category_text, ids_differ

    def category_names(self) -> list[str]:
        with reading(self._path):
            return category_names(category.get("name") for category in self._categories().values())

    def _categories(self) -> dict[Any, dict[str, Any]]:
        """Returns the categories by id, in the order of their labels."""
        listed = parse_json(self._category_text, self._path)
        return {
            id_order(category["id"]): category
            for category in (listed if isinstance(listed, list) else [])
            if isinstance(category, dict) and "id" in category
        }

    @cached_property
    def index(self) -> tuple[dict[Any, list[Raw]], dict[Any, int], set[Any]]:
        """Each image's annotations, each category's label, and the panoptic stuff categories."""
        if not self._ids_differ:
            raise InputError(
                f"Images in {self._path} share an id, so their annotations are ambiguous."
            )
        if (texts := split_json(self._path, _AnnotationTexts)) is None:
            raise InputError(f'{self._path} needs a list under "annotations".')
        by_image, used = defaultdict(list), set()
        with reading(self._path):
            for text in texts.annotations:
                ids = self._ids_in(text)
                by_image[id_order(ids.image_id)].append(text)
                used.update([id_order(one.category_id) for one in ids.segments_info or [ids]])
            categories = self._categories()
        in_order = [*categories, *sorted(used - categories.keys())]
        stuff = {key for key, category in categories.items() if not _is_set(category, "isthing", 1)}
        return by_image, {key: label for label, key in enumerate(in_order)}, stuff

    def objects(self, image_id: Any) -> list[Annotation]:
        """Parses one image's annotations, leaving out crowds and stuff."""
        by_image, labels, stuff = self.index
        objects = []
        for text in by_image.get(image_id, ()):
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
            except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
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


def _is_set(fields: dict[str, Any], key: str, default: int) -> bool:
    return str(fields.get(key, default)).lower() in ("1", "1.0", "true")


def annotation_of(annotation: dict[str, Any], box: Any, label: int) -> Annotation:
    """Converts a COCO-style annotation. A run-length mask is dropped, so the box serves as mask."""
    outlines = annotation.get("segmentation")
    outlines = outlines if isinstance(outlines, list) else []
    polygons = [list(map(finite, p)) for p in outlines if hasattr(p, "__len__") and len(p) >= 6]
    return Annotation(box, label, polygons, list(map(finite, annotation.get("keypoints", ()))))
