"""`torchvision:NAME`."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from PIL import Image
from torch import nn

from d2flops.errors import InputError, UnknownNameError, first_line, suggestion
from d2flops.runtime.call import Call
from d2flops.sources.data.pictures import Size
from d2flops.sources.data.targets import Targets
from d2flops.sources.models.subject import ModelOptions, Subject, building
from d2flops.sources.models.weights import Weights


class TorchvisionDetector(Subject):
    """It resizes and pads images itself."""

    takes_targets = True

    def fix_shape(self, shape: Size) -> None:
        super().fix_shape(shape)
        self.model.get_submodule("transform").fixed_size = shape[::-1]  # type: ignore[assignment]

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
        self._input_size = cache(lambda size: preset(Image.new("RGB", size[::-1])).shape[1:])

    def input_size(self, original: Size) -> Size:
        crops = hasattr(self._preset, "crop_size")  # and then every image ends up one size
        height, width = self._input_size((256, 256) if crops else original)
        return height, width

    def prepare(self, image: Image.Image) -> torch.Tensor:
        if self.shape is None:
            return self._preset(image)
        mean, std = (torch.tensor(v).view(3, 1, 1) for v in (self._preset.mean, self._preset.std))
        return (super().prepare(image) - mean) / std


def is_detector(model: nn.Module) -> bool:
    return any(
        cls.__name__ == "GeneralizedRCNNTransform"
        for cls in type(getattr(model, "transform", None)).__mro__
    )


def load_torchvision(name: str, options: ModelOptions) -> Subject:
    from torchvision import models

    known = [
        n for m in (models, models.detection, models.segmentation) for n in models.list_models(m)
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
        with building(options):
            model = builder(**{**keywords, **options.keywords()})
    except (TypeError, ValueError, OSError) as error:
        raise InputError(f"Cannot build torchvision's {name}: {first_line(error)}.") from error
    _check_keywords(builder, model, options)
    if is_detector(model):
        subject: Subject = TorchvisionDetector(model)
        if not options.pretrained and not options.training:
            subject.notes += _freeze_norms_as_published(builder, model)
    else:
        side = getattr(model, "image_size", None)  # a vision transformer takes only this one
        sizes = {"crop_size": side, "resize_size": side} if side else {}
        subject = WithPreset(model, weights.transforms(**sizes))
    if options.pretrained:
        subject.weights = Weights(str(weights), trained=True)
    return subject


def _check_keywords(builder: Callable[..., Any], model: nn.Module, options: ModelOptions) -> None:
    """The detectors swallow keywords that they do not know."""
    takers = [builder, *(vars(cls).get("__init__") for cls in type(model).__mro__)]
    known = {
        n
        for taker in filter(inspect.isfunction, takers)
        for n in inspect.signature(taker).parameters
    }
    for key, _ in options.overrides:
        if key not in known:
            raise UnknownNameError(f"{builder.__name__} takes no {key!r}.{suggestion(key, known)}")


def _freeze_norms_as_published(builder: Callable[..., Any], model: nn.Module) -> list[str]:
    """Some builders freeze batch norm only when they load weights, which changes the count."""
    from torchvision.ops import FrozenBatchNorm2d

    function = inspect.unwrap(builder)
    helpers = (function.__globals__.get(name) for name in function.__code__.co_names)
    functions = [function, *filter(inspect.isfunction, helpers)]
    if not any("FrozenBatchNorm2d if is_trained" in inspect.getsource(f) for f in functions):
        return []
    frozen = 0
    for parent in model.get_submodule("backbone").modules():
        for name, norm in parent.named_children():
            if isinstance(norm, nn.BatchNorm2d):
                setattr(parent, name, FrozenBatchNorm2d(norm.num_features))
                frozen += 2 * norm.num_features
    return [
        f"Batch norm is frozen, as in the published model. Unfrozen, it adds {frozen:,} parameters."
    ]
