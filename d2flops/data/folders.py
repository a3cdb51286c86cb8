"""Reading a folder of images, with its subfolders.

Datasets keep "label images", such as segmentation masks, among their photos. No model is run on
those, so they are recognized by the names of their folders and files, and left out with a note.
"""

import os
import re
from collections import Counter, deque
from collections.abc import Iterable
from pathlib import Path

from d2flops.data.dataset import SUFFIXES, Dataset, ImageInfo, dataset_at, is_image
from d2flops.data.fields import name_order
from d2flops.data.parsers import OtherFormat
from d2flops.render.notes import counts_text
from d2flops.results.notes import LabelImagesLeftOut, UnopenedFolders, UnreadFormats

_UNREAD_SUFFIXES = frozenset(
    """.heic .heif .hif .jxl .exr .hdr .psd .tga .svg .dcm .nii .raw .dng .cr2 .cr3 .crw .nef .nrw
    .arw .orf .pef .raf .rw2 .srw .mp4 .mov .avi .mkv .webm""".split()
)
SPLIT = r"(train|val|test)(ing|id|idation)?\d*"
_ONLY_EVER_LABELS = re.compile(
    rf"segmentation(class|object).*|gt(fine|coarse)|(panoptic|stuff)_(\w+_)?{SPLIT}(_pixelmaps)?"
    r"|stuffthingmaps.*|annotations_(detectron2|instance)|ann_dir|cityscapes_panoptic_\w+"
)
# These may as well be a class of photos, such as faces with masks, unless photos are beside them.
_OFTEN_LABELS = re.compile(
    rf".*(masks|labels)|panoptic.*|({SPLIT}[_-]?)?"
    r"(masks?|labels?|ann(ot(ation)?)?s?|gts?|ground_?truths?|seg(mentation)?s?|trimaps)([_-].*)?"
)
_PHOTOS = re.compile(rf".*(image|img|photo|frame|rgb).*|{SPLIT}")
_LABEL_ENDING = re.compile(r"[_-](mask|seg|label|gt|parts_\d+)\.png$", re.IGNORECASE)


def one_image(path: Path) -> Dataset:
    return dataset_at(path, [ImageInfo(path.name, path=str(path))])


class Folder:
    """The files in a folder and below it, other than hidden ones."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._files: list[str] = []
        self._in_label_folders: dict[str, str] = {}  # file -> its outermost label folder
        self._unopened: list[str] = []
        self._walk()
        self._images = self.files(SUFFIXES)
        self._label_images = self._find_label_images(self._images)

    def files(self, suffixes: Iterable[str]) -> list[str]:
        """Returns the files with one of these suffixes, in name order."""
        endings = tuple(suffixes)
        return sorted((f for f in self._files if f.lower().endswith(endings)), key=name_order)

    def has_photos(self) -> bool:
        return len(self._label_images) < len(self._images)

    def dataset(self) -> Dataset:
        """Returns the photos as a dataset, with notes on all that was left out."""
        unread = Counter(Path(file).suffix[1:].upper() for file in self.files(_UNREAD_SUFFIXES))
        if not self._images:
            others = f" that we read, but {counts_text(unread)}" if unread else ""
            raise OtherFormat(f"{self.root} holds no images{others}.")
        labels = self._label_images if self.has_photos() else {}  # label images alone are counted
        photos = [ImageInfo(image, path=image) for image in self._images if image not in labels]
        dataset, root = dataset_at(self.root, photos), str(self.root)
        if labels:
            dataset.notes.append(LabelImagesLeftOut(root, Counter(labels.values())))
        if unread:
            dataset.notes.append(UnreadFormats(root, unread))
        if self._unopened:
            dataset.notes.append(UnopenedFolders(root, list(self._unopened)))
        return dataset

    def _find_label_images(self, images: list[str]) -> dict[str, str]:
        """Maps each label image to where it is. A JPEG is one only if a photo has its stem."""
        places = self._in_label_folders
        outside = {os.path.splitext(image)[0] for image in images if image not in places}
        stems = set(map(os.path.basename, outside)) if places else set()
        labels = {}
        for image in images:
            if image not in places:
                if (ending := _LABEL_ENDING.search(image)) and image[: ending.start()] in outside:
                    labels[image] = "beside their photos"
            elif not image.lower().endswith((".jpg", ".jpeg")) or Path(image).stem in stems:
                labels[image] = f"in {os.path.relpath(places[image], self.root)}"
        return labels

    def _walk(self) -> None:
        """Lists the files. Enters each folder once, by its own name rather than by a link's."""
        top, seen = self.root.resolve(), set()
        waiting = deque([(str(self.root), "")])
        while waiting:
            folder, label_folder = waiting.popleft()
            if (real := Path(folder).resolve()) in seen:
                continue
            seen.add(real)
            subfolders, files = self._contents(folder)
            self._files += files
            if label_folder:
                self._in_label_folders |= dict.fromkeys(files, label_folder)
            beside_photos = any(map(is_image, files)) or any(
                _PHOTOS.fullmatch(entry.name.lower()) for entry in subfolders
            )
            for entry in subfolders:
                name = entry.name.lower()
                holds_labels = _ONLY_EVER_LABELS.fullmatch(name) or (
                    beside_photos and _OFTEN_LABELS.fullmatch(name) and not _PHOTOS.fullmatch(name)
                )
                step = entry.path, label_folder or (entry.path if holds_labels else "")
                if not entry.is_symlink():
                    waiting.appendleft(step)
                # A link to a folder above is a loop, and would bring in all its neighbours.
                elif Path(entry).resolve() not in (*top.parents, *real.parents):
                    waiting.append(step)

    def _contents(self, folder: str) -> tuple[list[os.DirEntry[str]], list[str]]:
        """Returns a folder's subfolders and files, and remembers what cannot be opened."""
        subfolders, files = [], []
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            self._unopened.append(folder)
            entries = []
        for entry in entries:
            if entry.name.startswith((".", "__MACOSX")):
                continue
            if not entry.is_symlink() or os.path.exists(entry):
                if entry.is_dir():
                    subfolders.append(entry)
                elif entry.is_file():
                    files.append(entry.path)
            elif is_image(entry.name):
                files.append(entry.path)  # to be reported as any missing image is
            else:
                self._unopened.append(entry.path)
        return subfolders, files
