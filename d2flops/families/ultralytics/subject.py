"""What an Ultralytics network is fed, and what its parts are."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import torch
from PIL import Image

from d2flops.anatomy import Anatomy
from d2flops.data.dataset import Size, padded
from d2flops.data.targets import Targets
from d2flops.families.checkpoints.loading import load_checkpoint
from d2flops.families.checkpoints.reading import Checkpoint
from d2flops.families.recipes import Recipe
from d2flops.families.subject import Subject
from d2flops.families.ultralytics.fusing import (
    Usage,
    arguments_of,
    as_deployed,
    as_list,
    as_trained,
    is_fused,
)
from d2flops.families.ultralytics.preprocessing import Letterbox, pad_evenly, source_of
from d2flops.families.ultralytics.targets import NOT_PIXELS, labels_for, numbered
from d2flops.families.ultralytics.vocabulary import class_embeddings, own_classes, set_classes
from d2flops.results.cost_data import ReportData
from d2flops.torch_utils.call import Call, first_float_weight

_TASK_OF_CLASS = {
    "ClassificationModel": "classify",
    "SegmentationModel": "segment",
    "PoseModel": "pose",
    "OBBModel": "obb",
    "SemanticSegmentationModel": "semantic",
    "DepthModel": "depth",
}
_LEAST_STRIDE = 32

_FUSED = (
    "Counted fused, as Ultralytics publishes and deploys it: batch norm is folded in, and "
    "training-only branches are gone."
)
_HALF_FUSED = (
    "Counted with batch norm folded in. This version of Ultralytics still runs the one-to-many "
    "head, cv2 and cv3, which is only for training. The deployed form costs less."
)
_UNFUSED = (
    "Counted unfused, with batch norm and any training-only branches. Ultralytics publishes and "
    "deploys the fused form, which costs less."
)
_FUSED_IN_TRAINING = "This model was already fused, so training it from the start costs more."
_NO_MASKS = (
    "The network ends at its prototypes. Making a mask of them for each detection is the "
    "predictor's work, and is not counted, as in the published figures."
)
_NO_TEXT_ENCODER = "The class names are embedded once, beforehand, so no text encoder is counted."


class YoloSubject(Subject):
    """One of the networks of `ultralytics.nn.tasks`, or a copy of it in the form that is run."""

    takes_targets = True
    model: Any

    def __init__(
        self, network: Any, usage: Usage, training: bool = False, keeps_its_form: bool = False
    ) -> None:
        self._network, self._usage = network, usage
        self._training, self._keeps_its_form = training, keeps_its_form
        super().__init__(self._as_run())
        self._classes = {cls.__name__ for cls in type(network).__mro__}
        self._task = next((t for c, t in _TASK_OF_CLASS.items() if c in self._classes), "detect")
        self.own_prompt = own_classes(network)
        self.takes_prompt = bool(self.own_prompt)
        self._letterbox = self._fitting(usage)
        self.assumed_resizing = self._letterbox.describe()
        if self._task == "classify":
            self.assumed_resizing = "scaled and cropped to {}x{}".format(*self._letterbox.frame)

    def _as_run(self) -> Any:
        if self._keeps_its_form:
            return self._network
        is_deployed = self._usage.fuse and not self._training
        return (as_deployed if is_deployed else as_trained)(self._network, self._usage.freeze)

    def load(self, checkpoint: Checkpoint) -> None:
        """Checkpoints hold the form that is trained."""
        self.weights = load_checkpoint(self._network, checkpoint)
        self.model = self.runnable = self._as_run()

    @cached_property
    def anatomy(self) -> Anatomy:
        """The YAML's `head` section is the neck, but for its last layer."""
        *layers, last = (f"model.{name}" for name, _ in self.model.model.named_children())
        described = getattr(self.model, "yaml", {})
        depth = len(described.get("backbone", ()))
        if depth + len(described.get("head", ())) != len(layers) + 1:  # changed since it was built
            return Anatomy({"head": [last]}, known_inputs=NOT_PIXELS)
        parts = {"backbone": layers[:depth], "neck": layers[depth:], "head": [last, ""]}
        return Anatomy(parts, known_inputs=NOT_PIXELS)

    # ---- images

    def _fitting(self, usage: Usage) -> Letterbox:
        trained_at = arguments_of(self.model)["imgsz"]
        if self._task == "classify":
            # A classifier that has not been trained carries the detectors' default.
            size = usage.imgsz or (trained_at if hasattr(self.model, "pt_path") else None) or 224
            stride = 1
        else:
            size = usage.imgsz or trained_at
            stride = max(int(max(getattr(self.model, "stride", [0]))), _LEAST_STRIDE)
        sides = as_list(size)
        frame = padded((sides[0], sides[-1]), stride)
        return Letterbox(frame, stride, not usage.rect, "RTDETRDetectionModel" in self._classes)

    @property
    def channels(self) -> int:
        """Grey and multispectral models state theirs."""
        described = getattr(self.model, "yaml", {})
        return described.get("channels", described.get("ch", 3))

    def input_size(self, original: Size) -> Size:
        return self._letterbox.frame if self._task == "classify" else self._letterbox.size(original)

    def cost_key(self, original: Size) -> Hashable:
        return self.input_size(original)  # the model sees nothing of the original

    def prepare(self, image: Image.Image, resize: bool) -> torch.Tensor:
        from ultralytics.data.augment import classify_transforms

        if self.channels == 1:
            image = image.convert("L").convert("RGB")
        if not resize:
            colours = super().prepare(image, resize)
        elif self._task == "classify":
            colours = classify_transforms(self._letterbox.frame)(image)
        else:
            colours = self._letterbox.apply(image)
        return colours[torch.arange(self.channels) % 3]

    def call(self, image: torch.Tensor, original: Size, targets: Targets | None) -> Call:
        given = (image.shape[-2], image.shape[-1])
        size = padded(given, self._letterbox.stride)  # or its pyramid's levels would not line up
        images = pad_evenly(image, size)[None]
        if targets is None:
            return Call(images)
        if given != original and given == self._letterbox.size(original):
            targets = Targets.scaled(targets.objects, given, self._letterbox.scaled(original))
        batch = {"img": images} | labels_for(self._task, self.model, targets, size)
        if self.takes_prompt:
            batch["txt_feats"] = class_embeddings(self.model)
        return Call(batch)

    def own_call(self, call: Call) -> Call:
        """A `YOLO` object's predictor stands between the caller and the network."""
        if self._keeps_its_form or self._training:
            return call
        source, weight = source_of(call), first_float_weight(self.model)
        if isinstance(source, Image.Image):
            source = self.prepare(source, resize=True)[None]
        return Call(source.to(weight.device, weight.dtype))

    def trainable_batch(self, call: Call) -> Call:
        (one,) = call.args
        return self.batch([call, Call(one | {"img": one["img"].flip(-1)})])

    def batch(self, calls: Sequence[Call]) -> Call:
        """Padded to its largest image, as the validator's batches are."""
        if isinstance(calls[0].args[0], dict):
            calls = [Call(numbered(call.args[0], number)) for number, call in enumerate(calls)]
        return super().batch(calls)

    def recipe(self) -> Recipe:
        """Its "auto" is AdamW for all but long runs. It keeps a moving average of the weights."""
        arguments = arguments_of(self.model)
        side = max(self._letterbox.frame)
        if scaling := float(arguments.get("multi_scale") or 0):
            side = int(side * (1 + (0.5 if arguments["multi_scale"] is True else scaling)))
        images = (4 if arguments["mosaic"] else 1) * (2 if arguments["mixup"] else 1)
        return Recipe(
            size=(side, side),
            precision="fp16" if arguments["amp"] else "fp32",
            optimizer="sgd" if arguments["optimizer"] == "SGD" else "adam",
            keeps_an_average=True,
            images_in_one=1 if self._task == "classify" else images,
        )

    # ---- running it

    def adjust(self, mode: str, shape: Size | None) -> None:
        """Give it the classes, and the settings that its trainer would."""
        from ultralytics.utils import IterableSimpleNamespace

        model = self.model
        if self.prompt:
            set_classes(model, len(self.prompt))
        model.args = IterableSimpleNamespace(**arguments_of(model))
        if hasattr(model.model[-1], "nc"):
            model.nc = model.model[-1].nc

    def notes_on(self, data: ReportData) -> list[str]:
        notes = [_NO_TEXT_ENCODER] * self.takes_prompt
        if data.training:
            return [_FUSED_IN_TRAINING] * is_fused(self.model) + notes
        head = self.model.model[-1]
        has_both_heads = all(getattr(head, name, None) for name in ("cv2", "one2one_cv2"))
        form = (_HALF_FUSED if has_both_heads else _FUSED) if is_fused(self.model) else _UNFUSED
        return [form, *[_NO_MASKS] * (self._task == "segment"), *notes]
