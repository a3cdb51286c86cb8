"""What `--data` may name."""

import importlib.util
import os
from pathlib import Path

from d2flops.errors import InputError
from d2flops.sources.data import synthetic
from d2flops.sources.data.catalog import registered_dataset
from d2flops.sources.data.coco import id_order, read_coco
from d2flops.sources.data.pictures import SUFFIXES, Dataset, Picture


def load_dataset(name: str, images: Path | None = None, wants_targets: bool = False) -> Dataset:
    path = Path(name).expanduser()
    if images is not None and not images.is_dir():
        raise InputError(f"--images {images} is not a folder. Check the path.")
    if path.is_dir():
        found = [*path.glob("annotations/instances*.json"), *path.glob("*.coco.json")]
        return read_coco(found[0], images) if wants_targets and len(found) == 1 else _folder(path)
    if path.is_file():
        if path.suffix.lower() in SUFFIXES:
            return Dataset(name, [Picture(path.name, path=str(path))], has_pixels=True)
        return read_coco(path, images)
    looks_like_a_path = os.sep in name or path.suffix.lower() in {".json", *SUFFIXES}
    if name == synthetic.NAME or (not looks_like_a_path and importlib.util.find_spec("detectron2")):
        return registered_dataset(name)
    hint = "" if looks_like_a_path else " A registered dataset needs detectron2."
    raise InputError(f"There is no file or folder {name}. Check the path given to --data.{hint}")


def _folder(root: Path) -> Dataset:
    paths = []
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__MACOSX"))]
        paths += [
            os.path.join(folder, name)
            for name in files
            if not name.startswith(".") and os.path.splitext(name)[1].lower() in SUFFIXES
        ]
    if not paths:
        raise InputError(
            f"{root} holds no images. Give --data an image folder or a COCO JSON file."
        )
    paths.sort(key=lambda path: (id_order(path), path))
    return Dataset(str(root), [Picture(path, path=path) for path in paths], has_pixels=True)
