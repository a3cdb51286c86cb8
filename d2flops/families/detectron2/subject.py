"""Feeding a detectron2 model: its resizing, inputs and ground truth, and its shortcuts."""

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import nn

from d2flops.anatomy import Anatomy
from d2flops.data.dataset import Dataset, Size, padded
from d2flops.data.targets import Targets
from d2flops.families.checkpoints.loading import load_checkpoint
from d2flops.families.checkpoints.reading import Checkpoint
from d2flops.families.detectron2.checkpoints import converter
from d2flops.families.detectron2.config import Config
from d2flops.families.detectron2.yacs_config import YacsConfig
from d2flops.families.family import BuildOptions
from d2flops.families.layouts import Layout, anatomy_by_names
from d2flops.families.proposals import DEFAULT_PROPOSALS, made_up_boxes, note_on_proposals
from d2flops.families.recipes import Recipe
from d2flops.families.stock import Library, PaddingDetector
from d2flops.families.subject import LabelRanges, ProjectConfig
from d2flops.results.cost_data import ReportData
from d2flops.torch_utils.call import Call, first_float_weight

# The feature pyramid is built around the backbone, and takes its name.
LAYOUTS = [Layout(backbone=r"backbone\.(bottom_up|net|body)", neck="backbone")]
#: The keys of an input dict that hold no pixels.
GROUND_TRUTH = ("instances", "sem_seg")

_STOCK = Library(
    "detectron2.modeling", "detectron2.layers", "detectron2.structures", "torchvision.ops"
)
_DETECTORS = ("GeneralizedRCNN", "ProposalNetwork", "RetinaNet", "FCOS")
# A tiny polygon: one of any size takes no tensor memory, but a large one is slow to draw.
_SPECK = [1.0, 1.0, 1.1, 1.0, 1.0, 1.1]

_PASTED_OFF_CPU = (
    "On this device detectron2 pastes each mask over the whole image, and on a CPU only within its "
    "box. So the fvcore metric is higher than on a CPU. No other metric differs."
)
_WITHOUT_TTA = (
    "The config turns on test-time augmentation (TEST.AUG.ENABLED), which the project's script "
    "wraps around the model. These figures are for the model without it: to include it, count a "
    "function that returns the wrapper."
)


class Detectron2Subject(PaddingDetector):
    """A model that takes `batched_inputs`. Without a config, detectron2's defaults apply."""

    pixel_type = torch.uint8
    takes_targets = True
    #: `gt_masks` is an (N, H, W) tensor, as in MaskFormer, and not one of detectron2's classes.
    _takes_plain_masks = False

    def __init__(self, model: nn.Module, config: Config | None) -> None:
        super().__init__(model)
        if config is not None:
            self._config = config
            self.seed, self.device = config.seed, config.device
            self.notes, self.changed_defaults = config.notes, config.changed_defaults
        else:
            self.assumed_resizing = "detectron2's default, as the model came without a config"
        self._has_a_config = config is not None
        #: How many proposals it must be given, if it makes none itself.
        self._proposals = 0
        if getattr(model, "proposal_generator", ...) is None:
            self._proposals = config.proposals if config else DEFAULT_PROPOSALS
            self.notes = [*self.notes, note_on_proposals(self._proposals)]

    @cached_property
    def _config(self) -> Config:
        """detectron2's defaults, unless the constructor was given a config."""
        return YacsConfig(None, BuildOptions(keeps_stock_defaults=True))

    @cached_property
    def anatomy(self) -> Anatomy:
        """The pyramid is the neck, and the proposal generator is part of the head."""
        return anatomy_by_names(self.model, LAYOUTS, GROUND_TRUTH)

    @cached_property
    def _augmentations(self) -> list[Any]:
        return self._config.augmentations()

    def resizing_notes(self) -> list[str]:
        if self._augmentations:
            return self._config.resizing_notes()
        keeps_sizes = "The config has no test-time resizing, so images keep their own size."
        return [keeps_sizes, *self._config.resizing_notes()]

    def own_dataset(self, training: bool, as_images: bool) -> Dataset | None:
        return self._config.dataset(training, as_images)

    def project_config(self) -> ProjectConfig:
        return self._config.for_project()

    def call_mapped(self, mapped: Any, call_on: Callable[[torch.Tensor], Call]) -> Call:
        if not isinstance(mapped, Mapping):
            return super().call_mapped(mapped, call_on)
        if self._proposals and "proposals" not in mapped:
            made_up = _proposals(tuple(mapped["image"].shape[1:]), self._proposals)
            mapped = {**mapped, "proposals": made_up}
        return Call([mapped])

    def _augmented(self, image: np.ndarray, sizes_only: bool = False) -> np.ndarray:
        """Apply the test-time augmentations. With `sizes_only`, resizing yields a blank image."""
        from detectron2.data.transforms import AugInput, Augmentation, ResizeTransform

        for step in self._augmentations:
            takes_image = isinstance(step, Augmentation) and step.input_args in (None, ("image",))
            if sizes_only and takes_image:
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

    def input_size(self, original: Size) -> Size:
        height, width = self._augmented(_blank(original), sizes_only=True).shape[:2]
        return height, width

    def notes_on(self, data: ReportData) -> list[str]:
        if data.training:
            return []
        has_masks = any(name.endswith("mask_head") for name in data.modules)
        pasted = has_masks and "grid_sampler" in data.operators
        notes = [_PASTED_OFF_CPU] if pasted and not first_float_weight(self.model).is_cpu else []
        if self._has_a_config and self._config.augments_at_test_time:
            notes.append(_WITHOUT_TTA)
        return notes

    def load(self, checkpoint: Checkpoint) -> None:
        self.weights = load_checkpoint(self.model, checkpoint, converter(self.model, checkpoint))

    @property
    def channels(self) -> int:
        """One for a config that reads images in grey."""
        return 1 if self._config.image_format == "L" else 3

    def prepare(self, image: Image.Image, resize: bool) -> torch.Tensor:
        from detectron2.data.detection_utils import convert_PIL_to_numpy

        pixels = convert_PIL_to_numpy(image, self._config.image_format)
        pixels = self._augmented(pixels) if resize else pixels
        return torch.from_numpy(pixels.transpose(2, 0, 1).copy())

    def call(self, image: torch.Tensor, original: Size, targets: Targets | None) -> Call:
        sample: dict[str, Any] = {"image": image, "height": original[0], "width": original[1]}
        if self._proposals:
            sample["proposals"] = _proposals((image.shape[1], image.shape[2]), self._proposals)
        if targets is not None:
            sample["instances"] = self._instances(targets)
            if self.label_ranges.pixel_classes:
                sample["sem_seg"] = targets.label_map(self.label_ranges.pixel_classes)
        return Call([sample])

    def with_inputs(self, call: Call, given: Call) -> Call:
        """Each is a key of the input dicts, and one without a name is "image"."""
        if len(given.args) + ("image" in given.kwargs) > 1:
            raise TypeError("only the image needs no name. Name the others by their keys")
        keys = dict(zip(["image"], given.args, strict=False)) | given.kwargs
        if len(sizes := set(map(len, keys.values()))) > 1:
            raise TypeError("their first dimensions, which are the batch, differ")
        ((usual,),) = call.args
        samples = [usual | {k: v[n] for k, v in keys.items()} for n in range(max(sizes, default=1))]
        return Call([_as_a_clip(one) if one["image"].ndim == 4 else one for one in samples])

    # ---- training

    @cached_property
    def label_ranges(self) -> LabelRanges:  # type: ignore[override]
        """Read from the attributes that detectron2's heads have, and that projects copy."""
        modules = dict(self.model.named_modules())
        stated = (getattr(module, "num_classes", None) for module in modules.values())
        classes = min((count for count in stated if isinstance(count, int)), default=1)
        keypoints = getattr(modules.get("roi_heads.keypoint_head"), "num_keypoints", 0)
        pixel_classes = getattr(modules.get("sem_seg_head"), "num_classes", 1)
        pixel_classes = getattr(
            modules.get("sem_seg_head.predictor"), "out_channels", pixel_classes
        )
        return LabelRanges(classes, keypoints, pixel_classes if "sem_seg_head" in modules else 0)

    def changes_targets_after(self, error: BaseException) -> bool:
        """Nothing but running a model shows which form of masks it takes."""
        if self._takes_plain_masks or "BitMasks" not in str(error):
            return False
        self._takes_plain_masks = True
        return True

    def _instances(self, targets: Targets) -> Any:
        """An `Instances` with the classes, boxes, keypoints and masks that the model takes."""
        from detectron2 import structures

        modules, ranges = dict(self.model.named_modules()), self.label_ranges
        instances = structures.Instances(targets.size)
        instances.gt_classes = targets.labels(ranges.classes)
        if any(getattr(module, "box_dim", 4) == 5 for module in modules.values()):
            upright = nn.functional.pad(targets.centred_boxes(), (0, 1))
            instances.gt_boxes = structures.RotatedBoxes(upright)
        else:
            instances.gt_boxes = structures.Boxes(targets.boxes())
        if ranges.keypoints:
            instances.gt_keypoints = structures.Keypoints(targets.keypoints(ranges.keypoints))
        # A stock detector without a mask head reads no masks. Any other model might.
        if "roi_heads.mask_head" in modules or not self._is_a_stock_detector:
            if (masks := self._masks(targets, modules)) is not None:
                instances.gt_masks = masks.tensor if self._takes_plain_masks else masks
        return instances

    def _masks(self, targets: Targets, modules: dict[str, nn.Module]) -> Any:
        """Bitmaps for a count. Memory and time need the form that training uses, or None."""
        from detectron2.modeling import BaseMaskRCNNHead
        from detectron2.structures import BitMasks, PolygonMasks

        if targets.purpose == "count":
            return BitMasks(targets.masks())
        head = modules.get("roi_heads.mask_head")
        takes_polygons = self._config.has_polygon_masks and not self._takes_plain_masks
        if isinstance(head, BaseMaskRCNNHead) and takes_polygons:
            is_timed = targets.purpose == "time"
            return PolygonMasks(
                targets.outlines() if is_timed else [[_SPECK]] * len(targets.objects)
            )
        has_masks = self._config.has_masks or any("mask" in name for name in modules)
        return BitMasks(targets.masks()) if has_masks else None

    def recipe(self) -> Recipe:
        if not self._has_a_config:  # the defaults say nothing of how this model is trained
            return self._config.recipe()._replace(precision=None, optimizer=None)
        backbone = getattr(self.model, "backbone", None)
        savings = self._config.savings(backbone) if isinstance(backbone, nn.Module) else ()
        return self._config.recipe()._replace(savings=tuple(savings)[:2])

    # ---- shortcuts for a stock model, which is detectron2's unchanged code

    @cached_property
    def _is_a_stock_detector(self) -> bool:
        """If so, it uses an image's original size only to rescale the final boxes and masks."""
        return type(self.model).__name__ in _DETECTORS and _STOCK.made(self.model)

    @cached_property
    def capacity_is_a_bound(self) -> bool:
        """True if the whole model is stock."""
        return _STOCK.made_all_of(self.model)

    def _padded(self, original: Size) -> Size | None:
        """In stock layers, the size before padding only clips the boxes."""
        if not (self._is_a_stock_detector and self.capacity_is_a_bound):
            return None
        backbone: Any = self.model.backbone
        constraints = getattr(backbone, "padding_constraints", {})
        side = constraints.get("square_size", 0)
        size = (side, side) if side > 0 else self.input_size(original)
        return padded(size, constraints.get("size_divisibility", backbone.size_divisibility))

    def cost_key(self, original: Size) -> Hashable:
        if self._is_a_stock_detector and not self.capacity_is_a_bound:
            return self.input_size(original)
        return super().cost_key(original)

    def adjust(self, mode: str, shape: Size | None) -> None:
        """At capacity detectron2 pastes no masks: that has no MACs, and needs the boxes' sizes."""
        from detectron2.structures import ROIMasks

        if mode == "capacity" and _STOCK.has_its_own(ROIMasks):
            without_pasting = patch.object(ROIMasks, "to_bitmasks", _unpasted)
            vars(self.model)["forward"] = without_pasting(self.model.forward)


def _unpasted(masks: Any, boxes: Any, height: int, width: int, threshold: float = 0.5) -> Any:
    """Masks of the whole image that depend on the pixels, as pasted ones do."""
    from detectron2.structures import BitMasks

    return BitMasks(masks.tensor[:, :1, :1].expand(-1, height, width) >= threshold)


def _as_a_clip(sample: dict[str, Any]) -> dict[str, Any]:
    """The form that video projects use: a list of frames, and of each one's objects with ids."""
    clip = sample | {"image": list(sample["image"])}
    if (instances := sample.get("instances")) is not None:
        instances.gt_ids = torch.arange(len(instances))
        clip["instances"] = [instances] * len(clip["image"])
    return clip


def _blank(size: Size) -> np.ndarray:
    return np.broadcast_to(np.uint8(0), (*size, 3))


def _proposals(size: Size, count: int) -> Any:
    from detectron2.structures import Boxes, Instances

    boxes = Boxes(made_up_boxes(size, count))
    return Instances(size, proposal_boxes=boxes, objectness_logits=torch.zeros(count))
