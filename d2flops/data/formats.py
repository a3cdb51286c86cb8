"""Choosing the reader for a path or a name."""

import importlib.util
import os
from pathlib import Path

from d2flops.data import synthetic
from d2flops.data.catalog import registered_dataset
from d2flops.data.coco import read_coco
from d2flops.data.folders import read_folder
from d2flops.data.pictures import SUFFIXES, Dataset, Picture
from d2flops.errors import InputError


def load_dataset(name: str, images: Path | None = None, wants_targets: bool = False) -> Dataset:
    path = Path(name).expanduser()
    if images is not None and not images.is_dir():
        raise InputError(f"{images} is not a folder. Check the path given to `images=`.")
    if path.is_dir():
        found = [*path.glob("annotations/instances*.json"), *path.glob("*.coco.json")]
        return (
            read_coco(found[0], images) if wants_targets and len(found) == 1 else read_folder(path)
        )
    if path.is_file():
        if path.suffix.lower() in SUFFIXES:
            return Dataset(name, [Picture(path.name, path=str(path))], has_pixels=True)
        return read_coco(path, images)
    looks_like_a_path = os.sep in name or path.suffix.lower() in {".json", *SUFFIXES}
    if name == synthetic.NAME or (not looks_like_a_path and importlib.util.find_spec("detectron2")):
        return registered_dataset(name)
    hint = "" if looks_like_a_path else " A registered dataset needs detectron2."
    raise InputError(f"There is no file or folder {name}. Check the path given to `data=`.{hint}")
