"""Feeding an mmdetection model: its test pipeline, its batches and its ground truth."""

import copy
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from PIL import Image
from torch import nn

from d2flops.anatomy import Anatomy
from d2flops.data.dataset import Dataset, Size, padded
from d2flops.data.targets import Targets
from d2flops.errors import InputError
from d2flops.families.mmdet import shortcuts
from d2flops.families.mmdet.anatomy import anatomy_of
from d2flops.families.mmdet.config import default_scope
from d2flops.families.mmdet.datasets import instantiate, named_dataset
from d2flops.families.mmdet.global_state import own_state
from d2flops.families.mmdet.preprocessing import Prepared, Preprocessing, unchanged
from d2flops.families.mmdet.recipe import recipe_of
from d2flops.families.mmdet.targets import (
    add_ground_truth,
    data_sample,
    label_ranges_of,
    trains_on_masks,
)
from d2flops.families.proposals import DEFAULT_PROPOSALS, made_up_boxes, note_on_proposals
from d2flops.families.recipes import Recipe
from d2flops.families.stock import treats_sides_alike
from d2flops.families.subject import LabelRanges, ProjectConfig, Subject
from d2flops.recording.events import Event, InputSize
from d2flops.torch_utils.call import Call


class Detector(Subject):
    """A model that takes `inputs` and `data_samples`.

    `cfg` is None if it came without a config. `only_predicts` says that no loss will be counted.
    """

    pixel_type = torch.uint8
    takes_targets = True

    def __init__(self, model: nn.Module, cfg: Any, only_predicts: bool = False) -> None:
        super().__init__(model)
        self._cfg, self._preprocessing = cfg, Preprocessing(cfg)
        self._only_predicts, self._has_a_fixed_shape = only_predicts, False
        self.takes_prompt = hasattr(model, "language_model")
        if not self._preprocessing.listed:
            self.assumed_resizing = "mmdetection's usual, as the model came without a test pipeline"
        self._needs_proposals = hasattr(model, "roi_head") and not getattr(model, "with_rpn", True)
        self.notes = [note_on_proposals(DEFAULT_PROPOSALS)] * self._needs_proposals

    @cached_property
    def anatomy(self) -> Anatomy:
        """A DETR's encoder is part of the neck, and an RPN of the head."""
        return anatomy_of(self.model)

    @cached_property
    def label_ranges(self) -> LabelRanges:  # type: ignore[override]
        """By the attributes that mmdetection's heads have."""
        ranges = label_ranges_of(self.model)
        return ranges._replace(classes=len(self.prompt)) if self.prompt else ranges

    # ---- from an image to the model's inputs

    @property
    def channels(self) -> int:
        """One for a config that reads images in grey."""
        return 1 if self._preprocessing.is_grey else 3

    def prepare(self, image: Image.Image, resize: bool) -> torch.Tensor:
        self._require_a_detector()
        pixels = self._preprocessing.as_loaded(image)
        if resize:
            return self._preprocessing.apply(pixels)
        return torch.from_numpy(pixels).permute(2, 0, 1).contiguous()

    def input_size(self, original: Size) -> Size:
        self._require_a_detector()
        return self._preprocessing.prepared(original).size

    def _require_a_detector(self) -> None:
        if type(self.model.data_preprocessor).__name__.startswith(("Track", "ReID")):
            raise InputError(
                f"{type(self.model).__name__} is for tracking, and takes no single image. Name the "
                'config of its detector, or use its own inputs with `loader="test_dataloader"`.'
            )

    def _require_one_branch(self) -> None:
        if type(self.model.data_preprocessor).__name__.startswith("MultiBranch"):
            raise InputError(
                f"{type(self.model).__name__} trains on several views of labelled and unlabelled "
                'images, which d2flops does not make up. Use `loader="train_dataloader"`.'
            )

    def _prepared_as(self, size: Size, original: Size) -> Prepared:
        if not self._has_a_fixed_shape:
            if (prepared := self._preprocessing.prepared(original)).size == size:
                return prepared
        return unchanged(size, original)

    def call(self, image: torch.Tensor, original: Size, targets: Targets | None) -> Call:
        self._require_a_detector()
        sample = data_sample(self._prepared_as((image.shape[1], image.shape[2]), original))
        if targets is not None:
            self._require_one_branch()
            has_masks = trains_on_masks(self.model, self._cfg)
            add_ground_truth(sample, targets, self.label_ranges, has_masks)
        return Call(MadeBatch(inputs=[image], data_samples=[self._completed(sample)]))

    def _completed(self, sample: Any) -> Any:
        """With what a dataset would add."""
        from mmengine.structures import InstanceData

        if self._needs_proposals and "proposals" not in sample:
            boxes = made_up_boxes(sample.img_shape[:2], DEFAULT_PROPOSALS)
            sample.proposals = InstanceData(bboxes=boxes, scores=torch.zeros(len(boxes)))
        if self.prompt and "text" not in sample:
            # With `custom_entities`, the text is not parsed, for which NLTK would download data.
            sample.set_metainfo({"text": tuple(self.prompt), "custom_entities": True})
        return sample

    def trainable_batch(self, call: Call) -> Call:
        norms = (m for m in self.model.modules() if hasattr(m, "track_running_stats"))
        if not any(norm.training for norm in norms):
            return call
        (image,), (sample,) = call.args[0].values()
        images, samples = [image, image.flip(-1)], [sample, copy.deepcopy(sample)]
        return Call(MadeBatch(inputs=images, data_samples=samples))

    def recipe(self) -> Recipe:
        return Recipe() if self._cfg is None else recipe_of(self._cfg)

    # ---- a project's own data

    def own_dataset(self, training: bool, as_images: bool) -> Dataset | None:
        return named_dataset(self._cfg, training)

    def project_config(self) -> ProjectConfig:
        if self._cfg is None:
            return ProjectConfig()
        return ProjectConfig(self._cfg, instantiate=partial(instantiate, self._cfg))

    def call_mapped(self, mapped: Any, call_on: Callable[[torch.Tensor], Call]) -> Call:
        """A pipeline's result becomes a batch of one."""
        from mmengine.dataset import pseudo_collate
        from mmengine.structures import BaseDataElement

        if not isinstance(mapped, Mapping) or not {"inputs", "data_samples"} <= mapped.keys():
            return super().call_mapped(mapped, call_on)
        if isinstance(mapped["data_samples"], list):
            return Call(mapped)
        if isinstance(mapped["data_samples"], BaseDataElement):
            self._completed(mapped["data_samples"])
        return Call(pseudo_collate([mapped]))

    # ---- running it

    def adjust(self, mode: str, shape: Size | None) -> None:
        self._has_a_fixed_shape = shape is not None
        if mode == "capacity" and shortcuts.has_stock_heads(self.model):
            shortcuts.skip_mask_resampling(self.model)
        accept_batches(self.model, default_scope(self._cfg))

    @cached_property
    def _is_stock(self) -> bool:
        return shortcuts.is_stock(self.model)

    @cached_property
    def capacity_is_a_bound(self) -> bool:
        """It is for mmdetection's own models as they predict. Its samplers are left to trials."""
        return self._only_predicts and self._is_stock and not shortcuts.needs_trials(self.model)

    @cached_property
    def _sees_only_the_padded_size(self) -> bool:
        return self._is_stock and not shortcuts.sees_the_original_size(self.model)

    @cached_property
    def _treats_sides_alike(self) -> bool:
        return treats_sides_alike(self.model)

    def _padded(self, original: Size) -> Size:
        multiple = getattr(self.model.data_preprocessor, "pad_size_divisor", 1)
        return padded(self.input_size(original), multiple)

    def cost_key(self, original: Size) -> Hashable:
        """Most stock models use the size before padding only to clip and rescale boxes."""
        if not self._sees_only_the_padded_size:
            return original
        size = self._padded(original)
        is_filled = tuple(self._preprocessing.prepared(original).facts.get("img_shape", ())) == size
        sides = tuple(sorted(size)) if self._treats_sides_alike else size
        return sides, is_filled and shortcuts.sees_the_padding(self.model)

    def size_events(self, original: Size) -> tuple[Event, ...]:
        return (InputSize(*self._padded(original)),) if self._sees_only_the_padded_size else ()


class MadeBatch(dict[str, Any]):
    """A batch that we made, at its final size. The preprocessor must not augment it."""


def accept_batches(model: Any, scope: str) -> None:
    """Let `forward` also take what a data loader gives. The end of the model's loan undoes it."""
    forward = model.forward
    for module in model.modules():
        # mmdet 3.3 asks every dense head for its loss as it predicts, and SSD's has none.
        if hasattr(module, "prior_generator") and not hasattr(module, "loss_cls"):
            vars(module)["loss_cls"] = None

    def step(*args: Any, **kwargs: Any) -> Any:
        is_a_batch = len(args) == 1 and isinstance(args[0], Mapping) and "inputs" in args[0]
        if not is_a_batch or kwargs:
            return forward(*args, **kwargs)
        with own_state(scope):
            batch = _ready_for(model.data_preprocessor, args[0])
            if not model.training:
                return model.test_step(batch)
            return _losses(forward(**model.data_preprocessor(batch, True), mode="loss"))

    step.__wrapped__ = forward  # type: ignore[attr-defined]
    vars(model)["forward"] = step


def _ready_for(preprocessor: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    from mmdet.models.utils import samplelist_boxtype2tensor
    from mmengine.model import BaseDataPreprocessor

    if not isinstance(batch, MadeBatch):
        return dict(batch)
    for module in preprocessor.modules():
        if getattr(module, "batch_augments", None):
            vars(module)["batch_augments"] = None
    if type(preprocessor) is BaseDataPreprocessor:  # the model was built without one
        samplelist_boxtype2tensor(batch["data_samples"])
        return {**batch, "inputs": torch.stack(batch["inputs"]).float()}
    return dict(batch)


def _losses(returned: Any) -> Any:
    """The terms that mmengine adds up. To us, one that is named just "loss" would be the sum."""
    if not isinstance(returned, Mapping):
        return returned
    return {"loss_" if key == "loss" else key: v for key, v in returned.items() if "loss" in key}
