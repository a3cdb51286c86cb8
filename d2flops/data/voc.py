"""Reading Pascal VOC's XML files, one per image, as VOC, labelImg, CVAT and Roboflow write it."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from xml.etree.ElementTree import Element

from d2flops.data.dataset import SUFFIXES, Annotation, Dataset, ImageInfo, dataset_at, is_image
from d2flops.data.fields import category_names, finite, name_order, stated_size
from d2flops.data.finding import (
    FILES_TO_JUDGE_BY,
    by_stem,
    label_files,
    parallel_folders,
    unlabelled_notes,
)
from d2flops.data.image_lists import listed_names
from d2flops.data.parsers import OtherFormat, read_lines, read_xml
from d2flops.errors import InputError

_ANNOTATION_FOLDERS = ("annotations", "xmls", "xml", "labels")
_CLASS_LISTS = ("classes.txt", "labels.txt", "label_list.txt", "class_names.txt")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(path: Path, files: list[str], image_root: Path | None, wants_targets: bool) -> Dataset:
    """Reads the XML `files` found at `path`. Where an image is missing, its XML gives the size."""
    photos_for = cache(partial(_photos_for, image_root=image_root))
    images = [_image_info(file, photos_for(os.path.dirname(file))) for file in files]
    return _attach(dataset_at(path, images, image_root), files, wants_targets)


def image_set_root(path: Path) -> Path | None:
    """Returns the VOC folder if `path` is one of its lists of ids, like ImageSets/Main/val.txt."""
    above = Path(os.path.abspath(path)).parents
    sets = [folder for folder in list(above)[:2] if folder.name.lower() == "imagesets"]
    return sets[0].parent if sets and not is_image(listed_names(path)[0][1]) else None


def read_image_set(path: Path, root: Path, image_root: Path | None, wants_targets: bool) -> Dataset:
    """Reads the images whose ids are listed in `path`, from the VOC folder `root`."""
    folder = next((f for f in root.iterdir() if f.name.lower() == "annotations"), root)
    xmls, photos = by_stem(folder, [".xml"]), _photos_for(str(root / "Annotations"), image_root)
    ids = set()
    for number, line in listed_names(path):
        # The list for one class has every image too, each followed by 1, 0 or -1.
        spellings = (line, re.sub(r"\s+-?\d+$", "", line))
        if not (known := [one for one in spellings if one in xmls or one in photos]):
            raise InputError(
                f"Line {number} of {path} is {line!r:.60}, but {root} has no annotation or image "
                "of that name. Correct the list."
            )
        ids.add(known[0])
    ordered = sorted(ids, key=name_order)
    images = [
        _image_info(xmls[name], photos)
        if name in xmls
        else ImageInfo(photos[name], path=photos[name], identifier=name)
        for name in ordered
    ]
    dataset, files = dataset_at(path, images, image_root), [xmls.get(name) for name in ordered]
    return _attach(dataset, files, wants_targets) if any(files) else dataset


def attach_voc_annotations(dataset: Dataset, wants_targets: bool) -> bool:
    """Gives images the annotations in their XML files. Returns False if they have none."""
    files = label_files(dataset, "annotations", ".xml")
    if not any(map(_is_voc, islice(filter(None, files), FILES_TO_JUDGE_BY))):
        return False
    for image, file in zip(dataset.images, files, strict=True):
        image.identifier = Path(image.name).stem
        if file and wants_targets:  # boxes that were drawn at another size must not pass
            image.stated_size = _size(_annotation(file), file)
    _attach(dataset, files, wants_targets)
    return True


def _is_voc(file: str) -> bool:
    with suppress(InputError):
        return read_xml(file).tag == "annotation"
    return False


def _annotation(file: str) -> Element:
    if (root := read_xml(file)).tag != "annotation":
        raise OtherFormat(f"{file} is not in Pascal VOC format, which starts with <annotation>.")
    return root


def _text(element: Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def _size(annotation: Element, file: str) -> tuple[int, int] | None:
    return stated_size({key: _text(annotation, f"size/{key}") for key in ("height", "width")}, file)


def _photos_for(folder: str, image_root: Path | None) -> dict[str, str]:
    """Maps stems to the image files that go with a folder of XML files."""
    beside = parallel_folders(folder, _ANNOTATION_FOLDERS, ("jpegimages", "images"))
    places = [str(image_root)] if image_root else [*beside, folder or "."]
    return {stem: file for place in places[::-1] for stem, file in by_stem(place, SUFFIXES).items()}


def _image_info(file: str, photos: dict[str, str]) -> ImageInfo:
    """Pairs an XML file with an image, by its own stem first: renaming leaves `filename` stale."""
    annotation, stem = _annotation(file), Path(file).stem
    stated = Path(_text(annotation, "filename").replace("\\", "/"))
    photo = photos.get(stem) or photos.get(stated.stem)
    return ImageInfo(photo or stated.name or stem, _size(annotation, file), photo, identifier=stem)


def _attach(dataset: Dataset, files: Sequence[str | None], wants_targets: bool) -> Dataset:
    """Makes `dataset` read its objects and class names from `files`, one for each image."""
    labels = cache(partial(_labels, list(filter(None, files))))
    dataset.read_categories = lambda: category_names(labels())
    for image, file in zip(dataset.images, files, strict=True):
        image.objects = partial(_objects, file, labels) if file else list
    if wants_targets:
        labels()  # now, or each forked worker would read every file
        dataset.notes += unlabelled_notes(files)
    return dataset


def _labels(files: list[str]) -> dict[str, int]:
    """Numbers the classes as a file such as classes.txt does, or else by the alphabet like VOC."""
    used = {_text(one, "name") for file in files for one in _annotation(file).findall("object")}
    folder = Path(files[0]).absolute().parent
    lists = (place / name for place in (folder, folder.parent) for name in _CLASS_LISTS)
    listed = next(([name for _, name in read_lines(one)] for one in lists if one.is_file()), [])
    names = dict.fromkeys(listed) if used <= set(listed) else sorted(used)
    return {name: label for label, name in enumerate(names)}


def _objects(file: str, labels: Callable[[], dict[str, int]]) -> list[Annotation]:
    """Reads a file's objects, without their `part`s, such as a person's hand."""
    objects = []
    for one in _annotation(file).findall("object"):
        name, corners = _text(one, "name"), [_text(one, f"bndbox/{key}") for key in _CORNERS]
        try:
            left, top, right, bottom = map(finite, corners)
        except ValueError as error:
            raise InputError(
                f"{file} has an object {name!r:.40} at {corners!r:.80}. "
                "Each needs a bndbox with numbers for xmin, ymin, xmax and ymax."
            ) from error
        # VOC counts pixels from 1, with both ends included.
        objects.append(Annotation((left - 1, top - 1, right, bottom), labels()[name]))
    return objects
