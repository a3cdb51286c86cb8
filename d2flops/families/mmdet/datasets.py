"""A config's own data: its dataset, its data loaders and its pipelines."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from d2flops.data.catalog import DatasetNotHere
from d2flops.data.dataset import Dataset
from d2flops.data.formats import load_dataset
from d2flops.errors import InputError
from d2flops.families.mmdet.config import default_scope
from d2flops.families.mmdet.global_state import own_state


def innermost_dataset(cfg: Any, loader: str) -> Mapping[str, Any]:
    """The config of a loader's first dataset, without its wrappers. Empty if there is none."""
    node = (cfg and cfg.get(loader)) or {}
    while inner := node.get("dataset") or next(iter(node.get("datasets") or ()), None):
        node = inner
    return node if isinstance(node, Mapping) else {}


def named_dataset(cfg: Any, training: bool) -> Dataset | None:
    """Read by us, if it is in COCO's format or is an image set of Pascal VOC."""
    loaders = ["train_dataloader"] * training + ["test_dataloader", "val_dataloader"]
    datasets = (innermost_dataset(cfg, loader) for loader in loaders)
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
    """The data loader at a key, or the pipeline at a key as a mapper."""
    from mmengine.dataset import Compose
    from mmengine.runner import Runner

    node = cfg
    for name in key.split("."):
        node = node.get(name) if hasattr(node, "get") else None
    with own_state(default_scope(cfg)):
        if isinstance(node, Mapping) and "sampler" in node:
            alone = {"num_workers": 0, "persistent_workers": False}
            return Runner.build_dataloader(copy.deepcopy(dict(node)) | alone)
        if isinstance(node, list):
            return _as_a_mapper(Compose(node))
    raise InputError(
        f"The config has no data loader or pipeline at {key}. Name one, such as test_dataloader "
        "or train_pipeline, or write MODULE:NAME."
    )


def _as_a_mapper(pipeline: Callable[[Any], Any]) -> Callable[[Mapping[str, Any]], Any]:
    """A mapper gets a record, which a pipeline knows under other names."""

    def mapper(record: Mapping[str, Any]) -> Any:
        return pipeline(
            {
                "img_path": record["file_name"],
                "img_id": record.get("image_id", 0),
                "height": record["height"],
                "width": record["width"],
                "seg_map_path": record.get("sem_seg_file_name"),
                "instances": list(map(_instance, record.get("annotations", ()))),
            }
        )

    return mapper


def _instance(annotation: Mapping[str, Any]) -> dict[str, Any]:
    box: Sequence[float] = annotation["bbox"]
    return {
        "bbox": [box[0], box[1], box[0] + box[2], box[1] + box[3]],
        "bbox_label": annotation["category_id"],
        "ignore_flag": annotation.get("iscrowd", 0),
        "mask": annotation.get("segmentation"),
    }
