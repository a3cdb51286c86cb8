"""Reading the datasets in detectron2's `DatasetCatalog`, each a list of dataset dicts."""

import os
from contextlib import ExitStack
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
    """Loads a dataset by name. That of the built-in scenes needs no detectron2."""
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
        with ExitStack() as stack:
            if "str" not in vars(np):  # NumPy dropped it, but detectron2 0.6's VOC loader uses it
                vars(np)["str"] = str
                stack.callback(delattr, np, "str")
            dicts = DatasetCatalog.get(name)
    except (OSError, ImportError, AssertionError) as error:
        missing = getattr(error, "filename", None)
        cause = f"{missing} is missing" if missing else first_line(error)
        raise DatasetNotHere(
            f"Cannot load the dataset {name}: {cause}. Set DETECTRON2_DATASETS to the folder that "
            "holds it, or pass `data=`."
        ) from error
    dataset = dataset_from_dicts(list(dicts), name)
    dataset.read_categories = partial(_class_names, name)
    return dataset


def _class_names(name: str) -> list[str]:
    from detectron2.data import MetadataCatalog

    metadata = MetadataCatalog.get(name) if name in MetadataCatalog else {}  # `get` would add it
    return category_names(metadata.get("thing_classes") or metadata.get("stuff_classes") or ())


def dataset_from_dicts(dicts: list[dict[str, Any]], name: str) -> Dataset:
    """Converts detectron2's dataset dicts, in the order of their image ids."""
    if not dicts:
        raise InputError(f"The dataset {name} is empty. Choose one that has images.")
    if not all(isinstance(one, dict) and "file_name" in one for one in dicts):
        raise InputError(f'Each item of the dataset {name} must be a dict with a "file_name".')
    ordered = sorted(dicts, key=lambda one: id_order(one.get("image_id", 0)))
    images = list(map(_image_info, ordered))
    has_pixels = any(image.path for image in images)
    source = DataSource(DataKind.REGISTERED, name, sizes_only=not has_pixels)
    return Dataset(source, images, has_pixels)


def _image_info(dataset_dict: dict[str, Any]) -> ImageInfo:
    file_name = str(dataset_dict["file_name"])
    return ImageInfo(
        file_name,
        stated_size(dataset_dict, f"Image {file_name}"),
        file_name if os.path.isfile(file_name) else None,
        partial(_objects, dataset_dict) if "annotations" in dataset_dict else None,
        identifier=dataset_dict.get("image_id"),
        dataset_dict=dataset_dict,
    )


def _objects(dataset_dict: dict[str, Any]) -> list[Annotation]:
    from detectron2.structures import BoxMode

    return [
        annotation_of(
            annotation,
            tuple(BoxMode.convert(annotation["bbox"], annotation["bbox_mode"], BoxMode.XYXY_ABS)),
            annotation["category_id"],
        )
        for annotation in dataset_dict["annotations"]
        if not annotation.get("iscrowd")
    ]
