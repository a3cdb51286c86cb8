"""Datasets that are registered with detectron2."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from d2flops.data import synthetic
from d2flops.data.coco import annotation_of
from d2flops.data.dataset import Annotation, Dataset, ImageInfo
from d2flops.data.fields import category_names, id_order, stated_size
from d2flops.errors import InputError, first_line, suggestion
from d2flops.results.method import DataKind, DataSource


class DatasetNotHere(InputError):  # noqa: N818
    """A dataset is not registered, or its files are not on this machine."""


def registered_dataset(name: str) -> Dataset:
    if name == synthetic.NAME:
        return synthetic.builtin_dataset()
    from detectron2.data import DatasetCatalog

    if name not in DatasetCatalog:
        hint = suggestion(name, [*DatasetCatalog.list(), synthetic.NAME])
        raise DatasetNotHere(
            f"{name!r} is neither a file, a folder nor a registered dataset.{hint} "
            "A function named in `setup=` can register one."
        )
    try:
        with _numpy_aliases():
            records = DatasetCatalog.get(name)
    except (OSError, ImportError, AssertionError) as error:
        missing = getattr(error, "filename", None)
        cause = f"{missing} is missing" if missing else first_line(error)
        raise DatasetNotHere(
            f"Cannot load the dataset {name}: {cause}. Set DETECTRON2_DATASETS to the folder that "
            "holds it, or pass `data=`."
        ) from error
    dataset = dataset_of_records(list(records), name)
    dataset.read_categories = partial(_class_names, name)
    return dataset


def _class_names(name: str) -> list[str]:
    from detectron2.data import MetadataCatalog

    metadata = MetadataCatalog.get(name) if name in MetadataCatalog else {}  # `get` would add it
    return category_names(metadata.get("thing_classes") or metadata.get("stuff_classes") or ())


@contextmanager
def _numpy_aliases() -> Iterator[None]:
    """The Pascal VOC loader of detectron2's release needs `np.str`."""
    missing = "str" not in vars(np)
    vars(np).setdefault("str", str)
    try:
        yield
    finally:
        if missing:
            del vars(np)["str"]


def dataset_of_records(records: list[dict[str, Any]], name: str) -> Dataset:
    if not records:
        raise InputError(f"The dataset {name} is empty. Choose one that has images.")
    if not all(isinstance(record, dict) and "file_name" in record for record in records):
        raise InputError(f'Each item of the dataset {name} must be a dict with a "file_name".')
    images = [
        ImageInfo(
            str(record["file_name"]),
            stated_size(record, f"Image {record['file_name']}"),
            _local_path(str(record["file_name"])),
            partial(_objects, record) if "annotations" in record else None,
            identifier=record.get("image_id"),
            record=record,
        )
        for record in sorted(records, key=lambda record: id_order(record.get("image_id", 0)))
    ]
    has_pixels = any(image.path for image in images)
    source = DataSource(DataKind.REGISTERED, name, sizes_only=not has_pixels)
    return Dataset(source, images, has_pixels)


def _local_path(file_name: str) -> str | None:
    return file_name if os.path.isfile(file_name) else None


def _objects(record: dict[str, Any]) -> list[Annotation]:
    from detectron2.structures import BoxMode

    return [
        annotation_of(
            annotation,
            tuple(BoxMode.convert(annotation["bbox"], annotation["bbox_mode"], BoxMode.XYXY_ABS)),
            annotation["category_id"],
        )
        for annotation in record["annotations"]
        if not annotation.get("iscrowd")
    ]
