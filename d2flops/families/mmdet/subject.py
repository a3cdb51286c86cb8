"""Feeding an mmdetection model: its test pipeline, its batches and its ground truth.

The model is called as mmengine's runner calls it. A batch, `{"inputs": ..., "data_samples": ...}`,
goes through its data preprocessor, and then through `forward` in "predict" or "loss" mode.
"""

import copy
import re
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
from d2flops.families.layouts import anatomy_by_names
from d2flops.families.mmdet import shortcuts
from d2flops.families.mmdet.config import default_scope
from d2flops.families.mmdet.datasets import instantiate, named_dataset
from d2flops.families.mmdet.global_state import own_state
from d2flops.families.mmdet.offline import kept_offline
from d2flops.families.mmdet.preprocessing import Preprocessing, unchanged
from d2flops.families.mmdet.recipe import recipe_of
from d2flops.families.mmdet.savings import savings_of
from d2flops.families.mmdet.targets import data_sample, label_ranges_of, set_ground_truth
from d2flops.families.proposals import DEFAULT_PROPOSALS, made_up_boxes, note_on_proposals
from d2flops.families.recipes import Recipe
from d2flops.families.stock import PaddingDetector
from d2flops.families.subject import LabelRanges, ProjectConfig
from d2flops.torch_utils.call import Call

_BOX_HEAD = re.compile(r"(.*\.)?roi_head(\.\d+)?\.(bbox|mask|mask_iou|grid)_head(\.\d+)?")
_TEXT_ENCODER = re.compile(r"(.*\.)?(language_model|text_feat_map)")


class MadeBatch(dict[str, Any]):
    """A batch that d2flops made, at its final size. The preprocessor must not augment it."""


class Detector(PaddingDetector):
    """A model that takes `inputs` and `data_samples`.

    `cfg` is None if it came without a config. `only_predicts` says that no loss will be counted.
    """

    pixel_type = torch.uint8
    takes_targets = True
    #: We built it from its config, so overrides would change it.
    takes_overrides = False
    #: The user asked for pretrained weights, so a tokenizer may be downloaded too.
    may_download = False

    def __init__(self, model: nn.Module, cfg: Any, only_predicts: bool = False) -> None:
        super().__init__(model)
        self._cfg, self._preprocessing = cfg, Preprocessing(cfg)
        self._only_predicts, self._has_a_fixed_shape = only_predicts, False
        self.takes_prompt = hasattr(model, "language_model")
        if not self._preprocessing.listed:
            self.assumed_resizing = "mmdetection's usual, as the model came without a test pipeline"
        self._needs_proposals = hasattr(model, "roi_head") and not getattr(model, "with_rpn", True)
        self.notes = [note_on_proposals(DEFAULT_PROPOSALS)] if self._needs_proposals else []

    @cached_property
    def anatomy(self) -> Anatomy:
        """Parts by their usual names. The rest of a detector, such as an RPN, is its head."""
        modules = dict(self.model.named_modules())
        parts = {part: list(names) for part, names in anatomy_by_names(self.model).parts.items()}
        for name in parts.get("backbone", ()):
            detector = name.rpartition(".")[0]
            if type(modules[detector]).__module__.startswith("mmdet."):
                parts["head"].append(detector)
        if text := list(filter(_TEXT_ENCODER.fullmatch, modules)):
            parts["text_encoder"] = text
        box_heads = [
            name
            for name, module in modules.items()
            if _BOX_HEAD.fullmatch(name) and not isinstance(module, nn.ModuleList)
        ]
        return Anatomy(parts, box_heads, known_inputs=["data_samples"])

    @cached_property
    def label_ranges(self) -> LabelRanges:  # type: ignore[override]
        """How many classes the heads predict, or the prompt names."""
        ranges = label_ranges_of(self.model)
        return ranges._replace(classes=len(self.prompt)) if self.prompt else ranges

    # ---- from an image to the model's inputs

    @property
    def channels(self) -> int:
        """3, or 1 for a config that reads images in grey."""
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

    def call(self, image: torch.Tensor, original: Size, targets: Targets | None) -> Call:
        self._require_a_detector()
        size = (image.shape[1], image.shape[2])
        prepared = None if self._has_a_fixed_shape else self._preprocessing.prepared(original)
        if prepared is None or prepared.size != size:
            prepared = unchanged(size, original)
        sample = data_sample(prepared)
        if targets is not None:
            if type(self.model.data_preprocessor).__name__.startswith("MultiBranch"):
                raise InputError(
                    f"{type(self.model).__name__} trains on several views of labelled and "
                    "unlabelled images, which d2flops does not make up. Use "
                    '`loader="train_dataloader"`.'
                )
            set_ground_truth(sample, targets, self.label_ranges, self._trains_on_masks())
        return Call(MadeBatch(inputs=[image], data_samples=[self._completed(sample)]))

    def _trains_on_masks(self) -> bool:
        """Whether to give the model masks. Some assigners act differently if they get any."""
        if any("mask" in name or "panoptic" in name for name, _ in self.model.named_modules()):
            return True
        return "'with_mask': True" in repr(self._cfg and self._cfg.get("train_dataloader"))

    def _completed(self, sample: Any) -> Any:
        """Add the proposals and the prompt that a dataset would give a `DetDataSample`."""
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
        if self._cfg is None:
            return Recipe()
        backbone, arguments = getattr(self.model, "backbone", None), self._cfg.model.get("backbone")
        has_keys = self.takes_overrides and backbone is not None and isinstance(arguments, Mapping)
        savings = savings_of(backbone, arguments) if has_keys else ()
        return recipe_of(self._cfg)._replace(savings=tuple(savings))

    # ---- a project's own data

    def own_dataset(self, training: bool, as_images: bool) -> Dataset | None:
        return named_dataset(self._cfg, training)

    def project_config(self) -> ProjectConfig:
        if self._cfg is None:
            return ProjectConfig()
        offline = kept_offline(self.may_download)  # a pipeline may load a tokenizer
        return ProjectConfig(self._cfg, instantiate=offline(partial(instantiate, self._cfg)))

    def call_mapped(self, mapped: Any, call_on: Callable[[torch.Tensor], Call]) -> Call:
        """Make a batch of one from a pipeline's result."""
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
        if mode == "capacity":
            shortcuts.skip_mask_resampling(self.model)
        _accept_batches(self.model, default_scope(self._cfg))
        if self.takes_prompt:
            vars(self.model)["forward"] = kept_offline(self.may_download)(self.model.forward)

    @cached_property
    def _shortcuts(self) -> shortcuts.Shortcuts:
        return shortcuts.shortcuts_for(self.model)

    @property
    def capacity_is_a_bound(self) -> bool:
        """True for most of mmdetection's unchanged models, but not with training's samplers."""
        return self._only_predicts and self._shortcuts.capacity_is_a_bound

    def _padded(self, original: Size) -> Size | None:
        if not self._shortcuts.sees_only_the_padded_size:
            return None
        multiple = getattr(self.model.data_preprocessor, "pad_size_divisor", 1)
        return padded(self.input_size(original), multiple)

    def cost_key(self, original: Size) -> Hashable:
        if not self._shortcuts.masks_the_padding:
            return super().cost_key(original)
        content = self._preprocessing.prepared(original).metainfo.get("img_shape", ())
        has_no_padding = tuple(content) == self._padded(original)
        return super().cost_key(original), has_no_padding


def _accept_batches(model: Any, scope: str) -> None:
    """Let `forward` also take a data loader's batch, until the model is restored."""
    forward = model.forward
    for module in model.modules():
        # mmdet 3.3 asks every dense head for its loss as it predicts, and SSD's has none.
        if hasattr(module, "prior_generator") and not hasattr(module, "loss_cls"):
            vars(module)["loss_cls"] = None

    def forward_batch(*args: Any, **kwargs: Any) -> Any:
        is_a_batch = len(args) == 1 and isinstance(args[0], Mapping) and "inputs" in args[0]
        if not is_a_batch or kwargs:
            return forward(*args, **kwargs)
        with own_state(scope):
            batch = _ready_for(model.data_preprocessor, args[0])
            if not model.training:
                return model.test_step(batch)
            return _losses(forward(**model.data_preprocessor(batch, True), mode="loss"))

    forward_batch.__wrapped__ = forward  # type: ignore[attr-defined]
    vars(model)["forward"] = forward_batch


def _ready_for(preprocessor: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    """A plain dict of the batch. For a `MadeBatch`, also turn off batch augmentation."""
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
    """The terms that mmengine adds up. "loss" is renamed, as d2flops takes that for the total."""
    if not isinstance(returned, Mapping):
        return returned
    return {"loss_" if key == "loss" else key: v for key, v in returned.items() if "loss" in key}
