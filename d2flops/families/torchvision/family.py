"""`torchvision:NAME`."""

import inspect
import re
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import nn

from d2flops.anatomy import Anatomy
from d2flops.costs import FORMULAS, CountedOp, Record, Shape
from d2flops.data.dataset import Size, padded
from d2flops.data.targets import Targets
from d2flops.errors import InputError, UnknownNameError, first_line, suggestion
from d2flops.families.building import building
from d2flops.families.checkpoints.loading import load_checkpoint
from d2flops.families.checkpoints.reading import Checkpoint, Tensors
from d2flops.families.family import BuildOptions, Family
from d2flops.families.layouts import Layout, anatomy_by_names
from d2flops.families.recipes import Recipe, within
from d2flops.families.stock import Library, treats_sides_alike
from d2flops.families.subject import Subject
from d2flops.families.torchvision.recipe import as_trained, notes_on_freezing
from d2flops.recording.events import Event, InputSize
from d2flops.results.method import Weights
from d2flops.torch_utils.call import Call

LAYOUTS = [
    # The feature pyramid is built around the backbone, and takes its name.
    Layout(backbone=r"backbone\.body", neck="backbone"),
    Layout(backbone=r"backbone\.features", neck=r"backbone\.extra"),  # SSD
]
_STOCK = Library("torchvision.models", "torchvision.ops")


class TorchvisionDetector(Subject):
    """A detector, which takes a list of images and resizes and pads them itself."""

    takes_targets = True

    @cached_property
    def anatomy(self) -> Anatomy:
        """The pyramid, or SSD's extra layers, is the neck."""
        return anatomy_by_names(self.model, LAYOUTS, known_inputs=["targets"])

    def input_size(self, original: Size) -> Size:
        return original

    @cached_property
    def capacity_is_a_bound(self) -> bool:
        """It is for torchvision's own detectors, if they are made of its own layers."""
        return _STOCK.made_all_of(self.model)

    def _resized(self, original: Size) -> Size:
        """What a stock transform makes of a size, before it pads."""
        transform: Any = self.model.transform
        if transform.fixed_size is not None:
            return transform.fixed_size[1], transform.fixed_size[0]
        scale = min(transform.min_size[-1] / min(original), transform.max_size / max(original))
        return int(original[0] * scale), int(original[1] * scale)

    def _padded(self, original: Size) -> Size:
        transform: Any = self.model.transform
        return padded(self._resized(original), transform.size_divisible)

    @cached_property
    def _treats_sides_alike(self) -> bool:
        return treats_sides_alike(self.model)

    def cost_key(self, original: Size) -> Hashable:
        """After a stock transform, stock layers see only the padded image."""
        if not self.capacity_is_a_bound:
            return original
        size = self._padded(original)
        return tuple(sorted(size)) if self._treats_sides_alike else size

    def size_events(self, original: Size) -> tuple[Event, ...]:
        """The padded size, and the resizing itself, which the fvcore metric prices."""
        if not self.capacity_is_a_bound:
            return ()
        resized = Record((), (Shape((self.channels, *self._resized(original))),))
        (cost,) = FORMULAS["aten::upsample_bilinear2d"](resized)
        return InputSize(*self._padded(original)), CountedOp("transform", cost)

    def adjust(self, mode: str, shape: Size | None) -> None:
        """At capacity, two steps that hold no contraction are skipped, if they are stock.

        Pasting masks has the size of the boxes, which is unknown. Frozen batch norm is written as
        a dozen free operators, which would be half of all that a ResNet runs.
        """
        from torchvision.ops import FrozenBatchNorm2d

        if mode == "capacity" and self.capacity_is_a_bound:
            for module in self.model.modules():
                if type(module) is FrozenBatchNorm2d:
                    vars(module)["forward"] = lambda features: features
        transform = self.model.get_submodule("transform")
        if mode == "capacity" and _STOCK.made(self.model) and _STOCK.made(transform):
            vars(transform)["postprocess"] = lambda detections, *_: detections
        if shape is not None:
            vars(transform)["fixed_size"] = shape[::-1]

    def call(self, image: torch.Tensor, original: Size, targets: Targets | None) -> Call:
        if targets is None:
            return Call([image])
        modules: dict[str, Any] = dict(self.model.named_modules())
        if "roi_heads.box_predictor.cls_score" in modules:
            classes = modules["roi_heads.box_predictor.cls_score"].out_features
        else:
            head = modules.get("head.classification_head")
            classes = getattr(head, "num_classes", getattr(head, "num_columns", 2))
        labels = (targets.labels(classes - 1) + 1).clamp(max=classes - 1)  # 0 is the background
        target = {"boxes": targets.boxes(), "labels": labels}
        if "roi_heads.mask_head" in modules:
            target["masks"] = targets.masks().byte()
        if (predictor := modules.get("roi_heads.keypoint_predictor")) is not None:
            target["keypoints"] = targets.keypoints(predictor.out_channels)
        return Call([image], [target])

    def call_mapped(self, mapped: Any, call_on: Callable[[torch.Tensor], Call]) -> Call:
        """Its datasets give an image and its target, and it takes a list of each."""
        if type(mapped) is tuple and len(mapped) == 2 and getattr(mapped[0], "ndim", 0) == 3:
            return Call(*([part] for part in mapped))
        return super().call_mapped(mapped, call_on)

    def recipe(self) -> Recipe:
        """As torchvision's reference scripts train it."""
        transform: Any = self.model.transform
        size = within(max(transform.min_size), transform.max_size)
        if transform.fixed_size is not None:
            size = transform.fixed_size[1], transform.fixed_size[0]
        return Recipe(size, optimizer="sgd")

    def trainable_batch(self, call: Call) -> Call:
        if not any(isinstance(module, nn.BatchNorm2d) for module in self.model.modules()):
            return call
        (image,), targets = call.args
        return Call([image, image.flip(-1)], targets * 2)


class WithPreset(Subject):
    """A classifier or segmenter, with the transform that its weights were evaluated under."""

    def __init__(self, model: nn.Module, preset: Any) -> None:
        super().__init__(model)
        self._preset = preset
        self._sizes: dict[Size, Size] = {}

    def input_size(self, original: Size) -> Size:
        if hasattr(self._preset, "crop_size"):  # every image ends up one size
            original = (256, 256)
        if original not in self._sizes:
            self._sizes[original] = super().input_size(original)
        return self._sizes[original]

    def cost_key(self, original: Size) -> Hashable:
        return self.input_size(original)  # the model sees nothing of the original

    def prepare(self, image: Image.Image, resize: bool) -> torch.Tensor:
        if resize:
            return self._preset(image)
        mean, std = (torch.tensor(v).view(3, 1, 1) for v in (self._preset.mean, self._preset.std))
        return (super().prepare(image, resize) - mean) / std

    def load(self, checkpoint: Checkpoint) -> None:
        self.weights = load_checkpoint(self.model, checkpoint, _without_dotted_layers)


def _without_dotted_layers(tensors: Tensors) -> Tensors:
    """DenseNet's published files have `norm.1` for `norm1`, which only a download converts."""
    dotted = re.compile(r"(denselayer\d+\.[a-z]+)\.(?=\d)")
    return {dotted.sub(r"\1", key): tensor for key, tensor in tensors.items()}


def _is_detector(model: nn.Module) -> bool:
    return any(
        cls.__name__ == "GeneralizedRCNNTransform"
        for cls in type(getattr(model, "transform", None)).__mro__
    )


class Torchvision(Family):
    """Its classifiers, detectors and segmenters."""

    prefix = "torchvision"
    libraries = ("torchvision",)

    def build(self, name: str, options: BuildOptions) -> Subject:
        from torchvision import models

        known = [
            n
            for m in (models, models.detection, models.segmentation)
            for n in models.list_models(m)
        ]
        if name.lower() not in known:
            hint = suggestion(name, known) or " torchvision.models.list_models() has the names."
            raise UnknownNameError(f"torchvision has no image model {name!r}.{hint}")
        builder, published = models.get_model_builder(name), models.get_model_weights(name)
        weights = getattr(published, "IMAGENET1K_V1", published.DEFAULT)
        keywords = {"weights": weights if options.pretrained else None}
        if "weights_backbone" in inspect.signature(builder).parameters:
            keywords["weights_backbone"] = None
        try:
            with building(options), as_trained(builder, options.keywords()):
                model = builder(**{**keywords, **options.keywords()})
        except (TypeError, ValueError, OSError) as error:
            raise InputError(f"Cannot build torchvision's {name}: {first_line(error)}.") from error
        _check_keywords(builder, model, options)
        if _is_detector(model):
            subject: Subject = TorchvisionDetector(model)
            subject.notes = notes_on_freezing(model, options.training)
        else:
            side = getattr(model, "image_size", None)  # the only size that a ViT takes
            sizes = {"crop_size": side, "resize_size": side} if side else {}
            subject = WithPreset(model, weights.transforms(**sizes))
        if options.pretrained:
            subject.weights = Weights(str(weights), trained=True)
        return subject

    def adopt(self, model: nn.Module) -> Subject | None:
        return TorchvisionDetector(model) if _is_detector(model) else None


def _check_keywords(builder: Callable[..., Any], model: nn.Module, options: BuildOptions) -> None:
    """The detectors swallow keywords that they do not know."""
    takers = [builder, *(vars(cls).get("__init__") for cls in type(model).__mro__)]
    known = {
        n
        for taker in filter(inspect.isfunction, takers)
        for n in inspect.signature(taker).parameters
    }
    for key in options.overrides:
        if key not in known:
            raise UnknownNameError(f"{builder.__name__} takes no {key!r}.{suggestion(key, known)}")


FAMILY = Torchvision()
