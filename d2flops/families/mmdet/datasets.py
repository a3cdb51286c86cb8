"""The data that a config describes: its dataset, its data loaders and its pipelines."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from d2flops.data.catalog import DatasetNotHere
from d2flops.data.dataset import Dataset
from d2flops.data.formats import load_dataset
from d2flops.errors import InputError
from d2flops.families.mmdet.config import default_scope
from d2flops.families.mmdet.global_state import own_state

TEST_LOADERS = ("test_dataloader", "val_dataloader")


def nested_datasets(cfg: Any, loader: str) -> list[Mapping[str, Any]]:
    """The configs of a loader's first dataset, of its wrappers and of the loader, in that order."""
    nodes = [(cfg and cfg.get(loader)) or {}]
    while inner := nodes[0].get("dataset") or next(iter(nodes[0].get("datasets") or ()), None):
        nodes.insert(0, inner)
    return nodes


def named_dataset(cfg: Any, training: bool) -> Dataset | None:
    """The config's dataset, which must be in COCO's format or an image set of Pascal VOC."""
    loaders = ("train_dataloader", *TEST_LOADERS) if training else TEST_LOADERS
    datasets = (nested_datasets(cfg, loader)[0] for loader in loaders)
    if (dataset := next((one for one in datasets if one.get("ann_file")), None)) is None:
        return None
    root = dataset.get("data_root") or ""
    annotations = os.path.join(root, dataset["ann_file"])
    is_readable = annotations.endswith(".json") or "ImageSets" in annotations
    if not is_readable or not os.path.isfile(annotations):
        raise DatasetNotHere(f"Cannot read the config's dataset, {annotations}. Pass `data=`.")
    images = Path(root, (dataset.get("data_prefix") or {}).get("img") or "")
    has_a_folder = annotations.endswith(".json") and images.is_dir()
    return load_dataset(annotations, images if has_a_folder else None, wants_targets=training)


def instantiate(cfg: Any, key: str) -> Any:
    """Build the data loader at a dotted key, or the pipeline there as a mapper of records."""
    from mmengine.dataset import Compose
    from mmengine.runner import Runner

    node = cfg
    for name in key.split("."):
        node = node.get(name) if hasattr(node, "get") else None
    with own_state(default_scope(cfg)):
        if isinstance(node, Mapping) and "sampler" in node:
            in_this_process = {"num_workers": 0, "persistent_workers": False}
            return Runner.build_dataloader(copy.deepcopy(dict(node)) | in_this_process)
        if isinstance(node, list):
            return partial(_run_pipeline, Compose(node))
    raise InputError(
        f"The config has no data loader or pipeline at {key}. Name one, such as test_dataloader "
        "or train_pipeline, or write MODULE:NAME."
    )


def _run_pipeline(pipeline: Callable[[Any], Any], record: Mapping[str, Any]) -> Any:
    """Run a pipeline on a record in detectron2's format, which is what mappers are given."""
    results = {
        "img_path": record["file_name"],
        "img_id": record.get("image_id", 0),
        "height": record["height"],
        "width": record["width"],
        "seg_map_path": record.get("sem_seg_file_name"),
        "instances": list(map(_instance, record.get("annotations", ()))),
    }
    return pipeline(results)


def _instance(annotation: Mapping[str, Any]) -> dict[str, Any]:
    box: Sequence[float] = annotation["bbox"]
    return {
        "bbox": [box[0], box[1], box[0] + box[2], box[1] + box[3]],
        "bbox_label": annotation["category_id"],
        "ignore_flag": annotation.get("iscrowd", 0),
        "mask": annotation.get("segmentation"),
    }
