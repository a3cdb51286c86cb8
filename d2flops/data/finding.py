"""Finding the image that a dataset names, and the label file that goes with an image."""

import os
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from d2flops.results.notes import Note, UnlabelledImages

_IMAGE_FOLDERS = ("images", "jpegimages")


class ImageFinder:
    """Finds files by the names that a dataset gives them, in some folders."""

    def __init__(self, folders: list[Path]) -> None:
        self._roots = [str(folder) for folder in folders if os.path.isdir(folder)]
        self._listing = cache(_listing)

    def find(self, file_name: str) -> str | None:
        """The longest tail of the name that exists: exports keep paths of other machines."""
        name = file_name.strip().replace("\\", "/")
        if os.path.isabs(name) and os.path.isfile(name):
            return name
        parts = [part for part in name.split("/") if part]
        for start in range(len(parts)):
            for root in self._roots:
                folder = os.path.join(root, *parts[start:-1])
                files = self._listing(folder)
                for spelling in (parts[-1], parts[-1].lower(), unquote(parts[-1])):
                    if spelling in files:
                        return os.path.join(folder, files[spelling])
        return None


def _listing(folder: str) -> dict[str, str]:
    """A folder's names, also in lower case: Windows does not tell them apart."""
    try:
        names = os.listdir(folder)
    except (OSError, ValueError):
        return {}
    return {name.lower(): name for name in names} | {name: name for name in names}


def by_stem(folder: str | Path, suffixes: Collection[str]) -> dict[str, str]:
    """A folder's files of some kinds. Of two with one stem, the first by name: .jpg, not .png."""
    names = map(os.path.splitext, sorted(set(_listing(str(folder)).values()), reverse=True))
    return {
        stem: os.path.join(folder, stem + suffix)
        for stem, suffix in names
        if suffix.lower() in suffixes and not stem.startswith(".")
    }


def parallel_folders(folder: str, own_names: Collection[str], names: Collection[str]) -> list[str]:
    """From `set/images/val` to `set/labels/val`, if `folder` is in one of `own_names`."""
    found = []
    for parts in (Path(os.path.abspath(folder)).parts, Path(folder).resolve().parts):
        for at in [at for at, part in enumerate(parts) if part.lower() in own_names][-1:]:
            beside = _listing(os.path.join(*parts[:at]))
            found += [
                os.path.join(*parts[:at], beside[name], *parts[at + 1 :])
                for name in names
                if name in beside
            ]
    return found


def label_files(images: list[str | None], folder_name: str, suffix: str) -> list[str | None]:
    """Each image's file of the same stem: in a folder that mirrors `images`, or else beside it."""

    @cache
    def files_for(folder: str) -> dict[str, str]:
        places = [*parallel_folders(folder, _IMAGE_FOLDERS, [folder_name]), folder]
        return next(filter(None, (by_stem(place, [suffix]) for place in places)), {})

    def file_for(image: str) -> str | None:
        folder, name = os.path.split(image)
        return files_for(folder or ".").get(os.path.splitext(name)[0])

    return [file_for(image) if image else None for image in images]


def unlabelled_notes(files: Sequence[str | None]) -> list[Note]:
    missing = files.count(None)
    if missing in (0, len(files)):
        return []
    return [UnlabelledImages(missing, len(files))]
