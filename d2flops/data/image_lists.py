"""Reading a text file that names one image in each line."""

import os
from pathlib import Path

from d2flops.data.dataset import Dataset, ImageInfo, dataset_at, is_image
from d2flops.data.finding import ImageFinder
from d2flops.data.parsers import OtherFormat, read_lines
from d2flops.errors import InputError
from d2flops.results.notes import MovedImages


def listed_names(path: Path) -> list[tuple[int, str]]:
    """Returns each line's number and name, without the quotes that Windows puts around a path."""
    names = [(number, line.strip('"').replace("\\", "/")) for number, line in read_lines(path)]
    if not names:
        raise InputError(f"{path} lists no images. Choose a dataset that has some.")
    return names


def read_list(path: Path, image_root: Path | None, root: Path | None = None) -> Dataset:
    """Reads the images in the list's order. `root` is one more folder that paths may start in."""
    lines = listed_names(path)
    for number, name in lines:
        if not is_image(name):
            raise OtherFormat(f"Line {number} of {path} names no image that we read: {name!r:.80}.")
    here = path.parent
    near = [image_root] if image_root else [here, root or here, here / "images"]
    starts = near if image_root else [*near, Path()]
    files = {name: _as_written(name, starts) for _, name in lines}
    moved = _moved(files, ImageFinder(near), path)
    files |= moved
    if not any(files.values()):
        raise InputError(
            f"None of the images in {path} was found, such as {lines[0][1]}. "
            "Correct the list, or pass it as `data=` with their folder as `images=`."
        )
    dataset = dataset_at(path, [ImageInfo(name, path=files[name]) for _, name in lines])
    dataset.notes = [MovedImages(str(path), moved)] if moved else []
    return dataset


def _as_written(name: str, starts: list[Path]) -> str | None:
    places = (str(start / os.path.expanduser(name)) for start in starts)
    return next(filter(os.path.isfile, places), None)


def _moved(files: dict[str, str | None], finder: ImageFinder, path: Path) -> dict[str, str]:
    """Finds the missing images by the ends of their paths, and refuses two that lead to one file.

    A list states no sizes, so nothing later would reveal a wrong image of the same name.
    """
    moved = {name: file for name in files if not files[name] and (file := finder.find(name))}
    owners = {os.path.abspath(file): name for name, file in files.items() if file and moved}
    for name, file in moved.items():
        if (other := owners.setdefault(os.path.abspath(file), name)) != name:
            raise InputError(f"{name} and {other} in {path} both lead to {file}. Correct the list.")
    return moved
