"""Running a config's test pipeline, its list of transforms, on an image that is in memory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from d2flops.data.dataset import Size
from d2flops.errors import InputError, explained
from d2flops.families.mmdet.config import cause_of, default_scope, registered
from d2flops.families.mmdet.datasets import TEST_LOADERS, nested_datasets
from d2flops.families.mmdet.global_state import own_state

_USUAL_STEPS = [
    {"type": "mmdet.Resize", "scale": (1333, 800), "keep_ratio": True},
    {"type": "mmdet.PackDetInputs"},
]
_OTHER_WAYS = "Pass `shape=`, or make its inputs with `mapper=` or `loader=`."


class Prepared(NamedTuple):
    """What the pipeline makes of an image of one size."""

    size: Size
    #: What the model is told of the image, such as `img_shape` and `scale_factor`.
    metainfo: dict[str, Any]


def unchanged(size: Size, original: Size) -> Prepared:
    """Describe an image that the pipeline did not make, and that fills its tensor."""
    metainfo = {
        "ori_shape": original,
        "img_shape": size,
        "scale_factor": (size[1] / original[1], size[0] / original[0]),
        "border": np.array([0, size[0], 0, size[1]], np.float32),  # CornerNet's
    }
    return Prepared(size, metainfo)


def _reads_files(step: Any) -> bool:
    """Whether a step loads a file. It is not built: the panoptic one needs a further package."""
    from mmcv.transforms import LoadAnnotations, LoadImageFromFile
    from mmdet.datasets import transforms
    from mmengine.registry import TRANSFORMS

    kind = step.get("type") if isinstance(step, Mapping) else type(step)
    if isinstance(kind, str):
        kind = registered(TRANSFORMS, kind, step.get("_scope_"))
    text_reader: Any = getattr(transforms, "LoadTextAnnotations", ())
    readers = (LoadImageFromFile, LoadAnnotations, text_reader)
    return isinstance(kind, type) and issubclass(kind, readers)


class Preprocessing:
    """The steps between loading an image and the model's own data preprocessor."""

    def __init__(self, cfg: Any) -> None:
        self._scope = default_scope(cfg)
        datasets = (nested_datasets(cfg, loader)[0] for loader in TEST_LOADERS)
        #: The steps as the config lists them. If it has none, mmdetection's usual ones are run.
        self.listed: list[Any] = next(filter(None, (one.get("pipeline") for one in datasets)), [])
        #: Whether the config reads images with one channel.
        self.is_grey = "grayscale" in str(self._reader_setting("color_type"))
        self._by_size: dict[Size, Prepared] = {}

    def _reader_setting(self, name: str) -> Any:
        """An argument of the first step, which reads the image's file."""
        first = self.listed[0] if self.listed else None
        return first.get(name) if isinstance(first, Mapping) else None

    @cached_property
    def _steps(self) -> list[Any]:
        """The built transforms, without those that read files."""
        from mmengine.dataset import Compose

        with self._running():
            wanted = [step for step in self.listed or _USUAL_STEPS if not _reads_files(step)]
            return Compose(wanted).transforms

    @contextmanager
    def _running(self) -> Iterator[None]:
        import cv2

        threads = cv2.getNumThreads()
        cv2.setNumThreads(0)  # workers are forked later, and would wait for its threads
        try:
            with explained("Cannot run the config's test pipeline", _OTHER_WAYS, cause_of=cause_of):
                with own_state(self._scope):
                    yield
        finally:
            cv2.setNumThreads(threads)

    def as_loaded(self, image: Image.Image) -> np.ndarray:
        """The pixels as mmcv reads them from a file: (H, W, C), in BGR order."""
        pixels = np.array(image.convert("L"))[..., None] if self.is_grey else np.array(image)
        return np.ascontiguousarray(pixels[..., ::-1])

    def apply(self, pixels: np.ndarray) -> torch.Tensor:
        """Run the pipeline on what `as_loaded` returned. The result is (C, H, W)."""
        original = (pixels.shape[0], pixels.shape[1])
        pixels = pixels.astype(np.float32) if self._reader_setting("to_float32") else pixels
        results: Any = {
            "img": pixels[..., 0] if self.is_grey else pixels,
            "img_id": 0,
            "img_path": None,
            "img_shape": original,
            "ori_shape": original,
        }
        if any("LoadProposals" in type(step).__name__ for step in self._steps):
            results["proposals"] = {"bboxes": np.zeros((1, 4))}
        with self._running():
            for step in self._steps:
                results = step(results)
        image = results.get("inputs") if isinstance(results, Mapping) else None
        if not isinstance(image, torch.Tensor) or image.ndim != 3:
            raise InputError(f"The config's test pipeline does not give one image. {_OTHER_WAYS}")
        size = (image.shape[1], image.shape[2])
        self._by_size[original] = Prepared(size, results["data_samples"].metainfo)
        return image

    def prepared(self, original: Size) -> Prepared:
        """What the pipeline made of the latest image of this size, or makes of a blank one."""
        if original not in self._by_size:
            self.apply(np.zeros((*original, 1 if self.is_grey else 3), np.uint8))
        return self._by_size[original]
