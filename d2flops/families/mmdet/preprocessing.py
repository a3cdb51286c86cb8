"""Running a config's test pipeline on an image that is already in memory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from d2flops.data.dataset import Size
from d2flops.errors import Error, InputError
from d2flops.families.mmdet.config import cause_of, default_scope
from d2flops.families.mmdet.datasets import innermost_dataset
from d2flops.families.mmdet.global_state import own_state

_USUAL = [
    {"type": "mmdet.Resize", "scale": (1333, 800), "keep_ratio": True},
    {"type": "mmdet.PackDetInputs"},
]
_OTHER_WAYS = "Pass `shape=`, or make its inputs with `mapper=` or `loader=`."


class Prepared(NamedTuple):
    """What the pipeline makes of an image of one size."""

    size: Size
    #: Its data sample's `metainfo`, such as `img_shape` and `scale_factor`.
    facts: dict[str, Any]


def unchanged(size: Size, original: Size) -> Prepared:
    """For an image that the pipeline did not make, and that fills its tensor."""
    facts = {
        "ori_shape": original,
        "img_shape": size,
        "scale_factor": (size[1] / original[1], size[0] / original[0]),
        "border": np.array([0, size[0], 0, size[1]], np.float32),  # CornerNet's
    }
    return Prepared(size, facts)


def _reads_files(step: Any) -> bool:
    """Judged before it is built, since the reader of panoptic labels needs a further package."""
    from mmcv.transforms import LoadAnnotations, LoadImageFromFile
    from mmdet.datasets import transforms
    from mmengine.registry import TRANSFORMS

    kind = step.get("type") if isinstance(step, Mapping) else type(step)
    if isinstance(kind, str):
        with TRANSFORMS.switch_scope_and_registry(step.get("_scope_")) as in_scope:
            kind = in_scope.get(kind)
    readers: Any = (
        LoadImageFromFile,
        LoadAnnotations,
        getattr(transforms, "LoadTextAnnotations", ()),
    )
    return isinstance(kind, type) and issubclass(kind, readers)


class Preprocessing:
    """The steps between loading an image and the model's own data preprocessor."""

    def __init__(self, cfg: Any) -> None:
        self._scope = default_scope(cfg)
        datasets = (innermost_dataset(cfg, key) for key in ("test_dataloader", "val_dataloader"))
        #: Empty if the config has none, and mmdetection's usual steps stand in.
        self.listed: list[Any] = next(filter(None, (one.get("pipeline") for one in datasets)), [])
        self._by_size: dict[Size, Prepared] = {}

    def _loader_setting(self, name: str) -> Any:
        first = self.listed[0] if self.listed else None
        return first.get(name) if isinstance(first, Mapping) else None

    @property
    def is_grey(self) -> bool:
        """Whether the config reads images with one channel."""
        return "grayscale" in str(self._loader_setting("color_type"))

    @cached_property
    def steps(self) -> list[Any]:
        """Built, but for those that read files."""
        from mmengine.dataset import Compose

        with self._running():
            return Compose([s for s in self.listed or _USUAL if not _reads_files(s)]).transforms

    @contextmanager
    def _running(self) -> Iterator[None]:
        import cv2

        threads = cv2.getNumThreads()
        cv2.setNumThreads(0)  # workers are forked later, and would wait for its threads
        try:
            with own_state(self._scope):
                yield
        except Error:
            raise
        except Exception as error:
            raise InputError(
                f"Cannot run the config's test pipeline: {cause_of(error)}. {_OTHER_WAYS}"
            ) from error
        finally:
            cv2.setNumThreads(threads)

    def as_loaded(self, image: Image.Image) -> np.ndarray:
        """As mmcv reads a file: (H, W, C), in BGR order."""
        pixels = np.array(image.convert("L"))[..., None] if self.is_grey else np.array(image)
        return np.ascontiguousarray(pixels[..., ::-1])

    def apply(self, pixels: np.ndarray) -> torch.Tensor:
        original = (pixels.shape[0], pixels.shape[1])
        pixels = pixels.astype(np.float32) if self._loader_setting("to_float32") else pixels
        results: Any = {
            "img": pixels[..., 0] if self.is_grey else pixels,
            "img_id": 0,
            "img_path": None,
            "img_shape": original,
            "ori_shape": original,
            "proposals": {"bboxes": np.zeros((1, 4))},  # for a step that loads them
        }
        if not any("LoadProposals" in type(step).__name__ for step in self.steps):
            del results["proposals"]
        with self._running():
            for step in self.steps:
                results = step(results)
        image = results.get("inputs") if isinstance(results, Mapping) else None
        if not isinstance(image, torch.Tensor) or image.ndim != 3:
            raise InputError(f"The config's test pipeline does not give one image. {_OTHER_WAYS}")
        size = (image.shape[1], image.shape[2])
        self._by_size[original] = Prepared(size, results["data_samples"].metainfo)
        return image

    def prepared(self, original: Size) -> Prepared:
        """What it made of the latest image of this size, or else of a blank one."""
        if original not in self._by_size:
            self.apply(np.zeros((*original, 1 if self.is_grey else 3), np.uint8))
        return self._by_size[original]
