"""detectron2's models, from a config file or a zoo name."""

import random
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from d2flops.errors import Error, InputError, first_line
from d2flops.runtime.call import Call
from d2flops.sources.data.pictures import Dataset, Size
from d2flops.sources.data.targets import Targets
from d2flops.sources.models.detectron2_config import (
    Config,
    importable_model_zoo,
    load_config,
    zoo_folder,
)
from d2flops.sources.models.subject import (
    ModelOptions,
    Subject,
    building,
    no_published_weights,
    require,
)
from d2flops.sources.models.weights import load_weights
from d2flops.sources.seeding import seed_everything

INSTALL = "It is not on PyPI: use environment.yml, or `conda install -c conda-forge detectron2`."


class Detectron2Subject(Subject):
    pixel_type = torch.uint8
    takes_targets = True

    def __init__(self, model: nn.Module, config: Config) -> None:
        super().__init__(model)
        self._config = config
        self.device = config.device
        self._input_size = cache(self._resized)
        self._needs_proposals = getattr(model, "proposal_generator", ...) is None
        if self._needs_proposals:
            self.notes.append(
                f"The model has no proposal generator, so it was given {config.proposals} made-up "
                "proposals for each image."
            )

    @cached_property
    def _augmentations(self) -> list[Any]:
        steps = self._config.augmentations()
        if not steps:
            self.notes.append(
                "The config has no test-time resizing, so images keep their own size."
            )
        return steps

    def own_dataset(self, training: bool) -> Dataset | None:
        return self._config.dataset(training)

    def _augmented(self, image: np.ndarray, sizes_only: bool = False) -> np.ndarray:
        from detectron2.data.transforms import AugInput, Augmentation, ResizeTransform

        for step in self._augmentations:
            if (
                sizes_only
                and isinstance(step, Augmentation)
                and step.input_args in (None, ("image",))
            ):
                try:
                    transform = step.get_transform(image)
                except (NotImplementedError, TypeError):
                    transform = None
                if isinstance(transform, ResizeTransform):
                    image = _blank((int(transform.new_h), int(transform.new_w)))
                    continue
            given = AugInput(np.ascontiguousarray(image))
            given.apply_augmentations([step])
            image = given.image
        return image

    def _resized(self, original: Size) -> Size:
        height, width = self._augmented(_blank(original), sizes_only=True).shape[:2]
        return height, width

    def input_size(self, original: Size) -> Size:
        return self._input_size(original)

    @cached_property
    def _only_rescales_instances(self) -> bool:
        """Whether the image's original size is used for nothing but the final boxes and masks."""
        from detectron2.modeling import GeneralizedRCNN, ProposalNetwork, RetinaNet

        return type(self.model) in (GeneralizedRCNN, ProposalNetwork, RetinaNet)

    def cost_key(self, original: Size) -> Hashable:
        return super().cost_key(original), None if self._only_rescales_instances else original

    @contextmanager
    def at_capacity(self) -> Iterator[None]:
        """Masks are not pasted into the image.

        That step holds no contraction, and its size follows from the boxes, which are unknown.
        """
        pastes = self._only_rescales_instances and hasattr(self.model, "roi_heads")
        if pastes:
            model: Any = self.model
            vars(model)["inference"] = partial(model.inference, do_postprocess=False)
        try:
            yield
        finally:
            if pastes:
                del vars(self.model)["inference"]

    @property
    def channels(self) -> int:
        return 1 if self._config.image_format == "L" else 3

    def prepare(self, image: Image.Image) -> torch.Tensor:
        from detectron2.data.detection_utils import convert_PIL_to_numpy

        pixels = convert_PIL_to_numpy(image, self._config.image_format)
        pixels = pixels if self.shape else self._augmented(pixels)
        return torch.from_numpy(pixels.transpose(2, 0, 1).copy())

    def call(self, image: torch.Tensor, original: Size, targets: Targets | None) -> Call:
        sample: dict[str, Any] = {"image": image, "height": original[0], "width": original[1]}
        if self._needs_proposals:
            sample["proposals"] = _proposals(
                (image.shape[1], image.shape[2]), self._config.proposals
            )
        if targets is not None:
            sample["instances"] = self._instances(targets)
            if (head := getattr(self.model, "sem_seg_head", None)) is not None:
                classes = getattr(getattr(head, "predictor", None), "out_channels", 1)
                sample["sem_seg"] = targets.label_map(classes)
        return Call([sample])

    def _instances(self, targets: Targets) -> Any:
        from detectron2 import structures

        modules = dict(self.model.named_modules())
        classes = [
            m.num_classes
            for m in modules.values()
            if isinstance(getattr(m, "num_classes", None), int)
        ]
        instances = structures.Instances(targets.size)
        instances.gt_classes = targets.labels(min(classes, default=1))
        if any(getattr(module, "box_dim", 4) == 5 for module in modules.values()):
            upright = nn.functional.pad(targets.centred_boxes(), (0, 1))
            instances.gt_boxes = structures.RotatedBoxes(upright)
        else:
            instances.gt_boxes = structures.Boxes(targets.boxes())
        if not self._only_rescales_instances or "roi_heads.mask_head" in modules:
            instances.gt_masks = structures.BitMasks(targets.masks())
        if (head := modules.get("roi_heads.keypoint_head")) is not None:
            instances.gt_keypoints = structures.Keypoints(targets.keypoints(head.num_keypoints))
        return instances


def _blank(size: Size) -> np.ndarray:
    return np.broadcast_to(np.uint8(0), (*size, 3))


def _proposals(size: Size, count: int) -> Any:
    from detectron2.structures import Boxes, Instances

    draws = torch.rand(count, 4, generator=torch.Generator().manual_seed(random.getrandbits(32)))
    corners = torch.cat([draws[:, :2] / 2, (draws[:, :2] + draws[:, 2:].clamp(min=0.1)) / 2], dim=1)
    boxes = Boxes(corners * torch.tensor(size[::-1] * 2))
    return Instances(size, proposal_boxes=boxes, objectness_logits=torch.zeros(count))


def load_detectron2(path: Path, options: ModelOptions) -> Subject:
    require("detectron2", f"The config {path}", INSTALL)
    config = load_config(path, options)
    seed = next(s for s in (options.seed, config.seed, 0) if s is not None)
    seed_everything(seed)
    skipped = options.weights or options.structure_only
    checkpoint = None if skipped else _checkpoint(path, config, options)
    try:
        with building(options, loads_weights=checkpoint is not None):
            model = config.build_model()
    except Error:
        raise
    except Exception as error:
        hint = " --setup module:function can register it." if "registry" in str(error) else ""
        raise InputError(f"Cannot build the model of {path}: {first_line(error)}{hint}") from error
    subject = Detectron2Subject(model, config)
    subject.seed = seed
    if checkpoint is not None:
        subject.weights = load_weights(model, checkpoint, options.trust_checkpoint, True)
    elif config.weights and not skipped:
        subject.weights.description = (
            f"random ({config.weights_key} is not downloaded without --pretrained)"
        )
    return subject


def _checkpoint(path: Path, config: Config, options: ModelOptions) -> Path | None:
    """The config's own checkpoint. One that is not on disk is fetched only on request."""
    location, asked = config.weights, config.weights_key in dict(options.overrides)
    if options.pretrained and not asked:
        location = _zoo_checkpoint(path) or location
        if not location:
            raise no_published_weights(str(path))
    if "://" not in location:
        return Path(location.partition("?")[0]).expanduser() if location else None
    if not (asked or options.pretrained):
        return None
    from detectron2.utils.file_io import PathManager

    try:
        return Path(PathManager.get_local_path(location.partition("?")[0]))
    except Exception as error:
        raise InputError(
            f"Cannot download {location}: {first_line(error)}. Fetch it, and pass --weights."
        ) from error


def _zoo_checkpoint(path: Path) -> str | None:
    folder = zoo_folder()
    if folder is None or not path.resolve().is_relative_to(folder.resolve()):
        return None
    with importable_model_zoo():
        from detectron2.model_zoo import get_checkpoint_url
    try:
        return get_checkpoint_url(path.resolve().relative_to(folder.resolve()).as_posix())
    except RuntimeError:
        return None
