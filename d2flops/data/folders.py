"""Folders of images."""

import os
from pathlib import Path

from d2flops.data.coco import id_order
from d2flops.data.pictures import SUFFIXES, Dataset, Picture
from d2flops.errors import InputError


def read_folder(root: Path) -> Dataset:
    paths = []
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__MACOSX"))]
        paths += [
            os.path.join(folder, name)
            for name in files
            if not name.startswith(".") and os.path.splitext(name)[1].lower() in SUFFIXES
        ]
    if not paths:
        raise InputError(f"{root} holds no images. Name an image folder or a COCO JSON file.")
    paths.sort(key=lambda path: (id_order(path), path))
    return Dataset(str(root), [Picture(path, path=path) for path in paths], has_pixels=True)
