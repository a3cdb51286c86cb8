"""Reading YOLO's `data.yaml` and label files, as Ultralytics and Roboflow write them.

The YAML says where each split's images are. An image's label file has a row for each object: its
class number, then a box, a polygon or a box with keypoints, in fractions of the image's size.
"""

import os
import re
import sys
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path, PurePosixPath
from typing import Any

from d2flops.data.dataset import Annotation, Dataset, ImageInfo, Schema, Size, is_image
from d2flops.data.fields import category_names, finite, name_order
from d2flops.data.finding import FILES_TO_JUDGE_BY, label_files, unlabelled_notes
from d2flops.data.folders import SPLIT, Folder, one_image
from d2flops.data.image_lists import read_list
from d2flops.data.parsers import OtherFormat, read_lines, read_yaml
from d2flops.errors import InputError
from d2flops.files import read_json
from d2flops.render.notes import note_text
from d2flops.results.method import DataKind, DataSource
from d2flops.results.notes import MissingSplit, Note

_FOR_INFERENCE = ("val", "validation", "valid", "test", "train")
_FOR_TRAINING = ("train", "val", "validation", "valid", "test")
_MODEL_KEYS = {"backbone", "head", "model", "MODEL", "_BASE_"}
_SPLIT_FOLDER = re.compile(SPLIT, re.IGNORECASE)
_ROW = re.compile(r"\d+(\.0*)?(\s+[-+.,\deE]+){4,}")
# Labels often reach a little over the edge. Beyond this they are pixels, and not fractions.
_FARTHEST = 2


class _LabelReader:
    """Reads label files, given what the YAML says about classes and keypoints."""

    def __init__(self, names: dict[int, Any] | None, kpt_shape: tuple[int, int] = (0, 3)) -> None:
        #: From a class's number to its label. None where the classes are not listed.
        self.classes = None if names is None else {key: label for label, key in enumerate(names)}
        self.keypoints, self.values_per_keypoint = kpt_shape

    def attach(self, dataset: Dataset, files: list[str | None], wants_targets: bool) -> None:
        if any(files):
            for image, file in zip(dataset.images, files, strict=True):
                image.objects = partial(self._objects, image, file)
            dataset.notes += unlabelled_notes(files) if wants_targets else []

    def _objects(self, image: ImageInfo, file: str | None) -> list[Annotation]:
        objects, size = {}, image.size()
        for number, line in read_lines(file) if file else []:
            try:
                row = tuple(map(finite, line.split()))
            except ValueError:
                row = ()
            try:
                objects[row] = self._annotation_of(row, size)  # a repeated row is one object
            except ValueError as error:
                raise InputError(f"Line {number} of {file} is {line!r:.60}: {error}.") from error
        return list(objects.values())

    def _annotation_of(self, row: tuple[float, ...], size: Size) -> Annotation:
        if self.keypoints:
            expected = 4 + self.keypoints * self.values_per_keypoint
            if len(row) != 1 + expected:
                raise ValueError(f"by kpt_shape it needs a class and {expected} numbers")
        elif len(row) < 5 or len(row) % 2 == 0:
            raise ValueError(
                "it needs a class and then a box of 4 numbers, or the x and y of a polygon's "
                "corners. Keypoints need kpt_shape in the YAML"
            )
        label, points = self._label(row[0]), row[1:5] if self.keypoints else row[1:]
        if max(map(abs, points)) > _FARTHEST:
            raise ValueError("its coordinates must be fractions of the image's width and height")
        scaled = [value * side for value, side in zip(points, cycle(size[::-1]))]
        if len(scaled) > 4:  # a polygon, or the corners of an oriented box
            xs, ys = scaled[::2], scaled[1::2]
            return Annotation((min(xs), min(ys), max(xs), max(ys)), label, [scaled])
        x, y, width, height = scaled
        box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        return Annotation(box, label, keypoints=self._keypoints(row[5:], size))

    def _label(self, number: float) -> int:
        if number < 0 or not number.is_integer():
            raise ValueError("its class must be a whole number, from 0")
        if self.classes is not None and int(number) not in self.classes:
            raise ValueError("its class is not among the YAML's names. Add it there")
        return int(number) if self.classes is None else self.classes[int(number)]

    def _keypoints(self, values: tuple[float, ...], size: Size) -> list[float]:
        keypoints = []
        for start in range(0, len(values), self.values_per_keypoint):
            x, y, *visibility = values[start : start + self.values_per_keypoint]
            keypoints += [x * size[1], y * size[0], *(visibility or [float(min(x, y) >= 0)])]
        return keypoints


def read_yolo(path: Path, wants_targets: bool) -> Dataset:
    """Reads the first split that is on this machine. The YAML's `download` key is never run."""
    content = read_yaml(path)
    splits = _splits(content, path, _FOR_TRAINING if wants_targets else _FOR_INFERENCE)
    # One root for all splits, or a missing one could be taken from another dataset.
    for root in _roots(content, path):
        notes: list[Note] = []
        for split, listed in splits.items():
            places = {name: _locate(name, root) for name in listed}
            missing = [name for name, place in places.items() if place is None]
            if not missing:
                found = list(filter(None, places.values()))
                paths = list(map(os.path.normpath, found))
                source = DataSource(DataKind.PATH, str(path), split, paths)
                dataset = _read_split(source, found, root)
                dataset.notes += notes
                names = _class_names(content.get("names"))
                dataset.read_categories = partial(category_names, list((names or {}).values()))
                dataset.schema = _schema(content, path)
                reader = _LabelReader(names, _keypoint_shape(content, path))
                reader.attach(dataset, label_files(dataset, "labels", ".txt"), wants_targets)
                return dataset
            absence = MissingSplit(str(path), split, missing[0])
            if len(missing) < len(places):
                raise InputError(f"{note_text(absence)} Correct it, or take it off the list.")
            notes.append(absence)
    raise InputError(
        f"No split of {path} is here, such as {next(iter(splits.values()))[0]}. d2flops downloads "
        'nothing: get the dataset, and name its folder under "path" in that file.'
    )


def read_schema(path: Path) -> Schema:
    """Reads what the YAML says of the model, which needs none of its images."""
    content = read_yaml(path)
    _splits(content, path, _FOR_TRAINING)  # which refuses any other YAML
    return _schema(content, path)


def has_a_split(path: Path) -> bool:
    """Whether any of the YAML's images are on this machine."""
    content = read_yaml(path)
    names = [name for split in _splits(content, path, _FOR_TRAINING).values() for name in split]
    return any(_locate(name, root) for root in _roots(content, path) for name in names)


def attach_yolo_labels(dataset: Dataset, wants_targets: bool) -> None:
    """Gives images without a YAML their labels, unless their text files are, say, captions."""
    files = label_files(dataset, "labels", ".txt")
    texts = filter(None, map(_first_line, filter(None, files)))
    if any(map(_ROW.fullmatch, islice(texts, FILES_TO_JUDGE_BY))):
        _LabelReader(names=None).attach(dataset, files, wants_targets)


def _first_line(file: str) -> str:
    try:
        return next((line for _, line in read_lines(file)), "")
    except InputError:
        return ""


def _splits(content: Any, path: Path, order: tuple[str, ...]) -> dict[str, list[str]]:
    """Returns the paths that the YAML gives for each split, with the splits in `order`."""
    keys = content if isinstance(content, dict) else {}
    if _MODEL_KEYS & keys.keys() and "names" not in keys:
        raise InputError(
            f"{path} describes a model, not a dataset. Name it as the model, and pass the "
            "dataset's own YAML as `data=`."
        )
    splits = {name: keys[name] for name in order if keys.get(name)}
    if not splits:
        raise OtherFormat(f'{path} is no YOLO dataset, with its images under "train" or "val".')
    return {
        name: [_path_in(one, name, path) for one in (value if isinstance(value, list) else [value])]
        for name, value in splits.items()
    }


def _path_in(value: Any, key: str, path: Path) -> str:
    if not isinstance(value, str):
        raise InputError(f'"{key}" in {path} must be a path. Put a number or a date in quotes.')
    return os.path.expanduser(value.strip().replace("\\", "/"))


def _roots(content: dict[str, Any], path: Path) -> list[Path]:
    """Returns the folders that the splits' paths may start in. Ultralytics uses `datasets/`."""
    here = path.parent
    if not content.get("path"):
        return [here, Path()]
    root = _path_in(content["path"], "path", path)
    starts = [here, Path(), here / "datasets", here / "../datasets", Path("datasets")]
    starts += _datasets_folder()
    if named := [start / root for start in starts if os.path.isdir(start / root)]:
        return [*named, here]
    return [*(here / tail for tail in _tails(root)), here]


def _datasets_folder() -> list[Path]:
    """Returns the `datasets_dir` in Ultralytics' settings, if it has any, without importing it."""
    usual = {"win32": "~/AppData/Roaming", "darwin": "~/Library/Application Support"}
    home = usual.get(sys.platform) or os.getenv("XDG_CONFIG_HOME") or "~/.config"
    chosen = Path(os.getenv("YOLO_CONFIG_DIR") or home).expanduser()
    for folder in (chosen / "Ultralytics", chosen):  # older versions add no folder of their own
        with suppress(InputError, KeyError, TypeError):
            return [Path(read_json(folder / "settings.json")["datasets_dir"]).expanduser()]
    return []


def _locate(name: str, root: Path) -> Path | None:
    return next(filter(os.path.exists, (root / tail for tail in [name, *_tails(name)])), None)


def _tails(name: str) -> list[str]:
    """Returns the path with ever more leading parts dropped, but never a split's own name.

    Those parts may be Roboflow's `../`, or the folders of another machine.
    """
    parts = PurePosixPath(name).parts
    tails = ["/".join(parts[start:]) for start in range(1, len(parts))]
    splits = [index for index, part in enumerate(parts) if _SPLIT_FOLDER.fullmatch(part)]
    return tails[: splits[-1]] if splits else tails


def _read_split(source: DataSource, places: list[Path], root: Path) -> Dataset:
    """Joins a split's folders, images and list files, in name order as Ultralytics does."""
    dataset = Dataset(source, has_pixels=True)
    for place in places:
        if place.is_dir():
            part = Folder(place).dataset()
        else:
            part = one_image(place) if is_image(place.name) else read_list(place, None, root)
        dataset.images += part.images
        dataset.notes += part.notes
    dataset.images.sort(key=lambda image: name_order(image.path or image.name))
    return dataset


def _class_names(names: Any) -> dict[int, Any] | None:
    """Returns the YAML's `names` by class number and in that order, or None if it has none."""
    if isinstance(names, dict) and all(str(key).isdecimal() for key in names):
        return {int(key): names[key] for key in sorted(names, key=int)}
    return dict(enumerate(names)) if isinstance(names, list) else None


def _schema(content: dict[str, Any], path: Path) -> Schema:
    def count(key: str) -> int | None:
        if (value := content.get(key)) is None:
            return None
        if not re.fullmatch(r"[1-9]\d{0,5}(\.0*)?", str(value).strip()):
            raise InputError(f'"{key}" in {path} is {value!r:.40}. Give a whole number, from 1.')
        return int(float(value))

    keypoints, masks = _keypoint_shape(content, path), _roots(content, path)[0] / "masks"
    return Schema(
        classes=len(_class_names(content.get("names")) or ()) or count("nc"),
        channels=count("channels") or 3,
        keypoint_shape=keypoints if keypoints[0] else None,
        has_label_images=bool(content.get("masks_dir")) or os.path.isdir(masks),
    )


def _keypoint_shape(content: dict[str, Any], path: Path) -> tuple[int, int]:
    """Returns how many keypoints an object has, and how many values each of them has."""
    try:
        keypoints, values = map(int, content.get("kpt_shape") or (0, 3))
        if keypoints < 0 or values not in (2, 3):
            raise ValueError
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f'"kpt_shape" in {path} must be like [17, 3] or [17, 2].') from error
    return keypoints, values
