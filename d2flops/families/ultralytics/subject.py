"""Feeding an Ultralytics network as its predictor or its trainer would.

Its predictor fuses a network: batch norm is folded into the convolutions, and branches that only
training needs are dropped. Its published figures are those of the fused network.
"""

import copy
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import torch
from PIL import Image

from d2flops.anatomy import Anatomy
from d2flops.data.dataset import Size, padded
from d2flops.data.targets import Targets
from d2flops.errors import explained
from d2flops.families.checkpoints.loading import load_checkpoint
from d2flops.families.checkpoints.reading import Checkpoint
from d2flops.families.recipes import Recipe
from d2flops.families.subject import Subject
from d2flops.families.ultralytics.config import CLASS_OF_TASK, RunSettings, as_list
from d2flops.families.ultralytics.preprocessing import Letterbox, pad_evenly, source_of
from d2flops.families.ultralytics.recipe import arguments_of, recipe_of
from d2flops.families.ultralytics.targets import labels_for
from d2flops.families.ultralytics.vocabulary import class_embeddings, own_classes, set_classes
from d2flops.results.cost_data import ReportData
from d2flops.torch_utils.call import Call, first_float_weight

_LEAST_STRIDE = 32
# The keys of a training batch that hold no pixels.
_NOT_PIXELS = """batch_idx cls bboxes resized_shape keypoints masks sem_masks semantic_mask depth
    txt_feats""".split()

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
    """A network of `ultralytics.nn.tasks`. What is counted is a copy, fused for inference.

    With `as_given` it is the network itself, neither fused nor unfrozen.
    """

    takes_targets = True
    model: Any

    def __init__(
        self, network: Any, settings: RunSettings, training: bool = False, as_given: bool = False
    ) -> None:
        self._network, self._settings = network, settings
        self._training, self._as_given = training, as_given
        super().__init__(self._model_to_count())
        self._classes = {cls.__name__ for cls in type(network).__mro__}
        self._task = next((t for t, c in CLASS_OF_TASK.items() if c in self._classes), "detect")
        self.own_prompt = own_classes(network)
        self.takes_prompt = bool(self.own_prompt)
        self._letterbox = self._letterbox_for(settings)
        self.assumed_resizing = self._letterbox.describe()
        if self._task == "classify":
            self.assumed_resizing = "scaled and cropped to {}x{}".format(*self._letterbox.frame)

    def _model_to_count(self) -> Any:
        if self._as_given:
            return self._network
        # YOLO-World may keep a CLIP model, which no image reaches. The copy does without it.
        model = copy.deepcopy(self._network, {id(getattr(self._network, "clip_model", None)): None})
        if self._training or not self._settings.fuse:
            return _unfreeze(model.train(), self._settings.freeze)
        advice = "Override fuse=False to count it as it is."
        with explained("Ultralytics cannot fuse this model", advice):
            return _unfreeze(model.eval().fuse(verbose=False), self._settings.freeze)

    def load(self, checkpoint: Checkpoint) -> None:
        """Load into the unfused network, whose keys a checkpoint has, and then copy it again."""
        self.weights = load_checkpoint(self._network, checkpoint)
        self.model = self.runnable = self._model_to_count()

    @cached_property
    def anatomy(self) -> Anatomy:
        """As in the YAML, whose `head` section is the neck but for its last layer, the head."""
        *layers, last = (f"model.{name}" for name, _ in self.model.model.named_children())
        description = getattr(self.model, "yaml", {})
        depth = len(description.get("backbone", ()))
        if depth + len(description.get("head", ())) != len(layers) + 1:  # it has been changed
            return Anatomy({"head": [last]}, known_inputs=_NOT_PIXELS)
        parts = {"backbone": layers[:depth], "neck": layers[depth:], "head": [last, ""]}
        return Anatomy(parts, known_inputs=_NOT_PIXELS)

    # ---- images

    def _letterbox_for(self, settings: RunSettings) -> Letterbox:
        trained_at = arguments_of(self.model)["imgsz"]
        if self._task == "classify":
            # A classifier that has not been trained carries the detectors' default.
            size = settings.imgsz or (trained_at if hasattr(self.model, "pt_path") else None) or 224
            stride = 1
        else:
            size = settings.imgsz or trained_at
            stride = max(int(max(getattr(self.model, "stride", [0]))), _LEAST_STRIDE)
        sides = as_list(size)
        frame = padded((sides[0], sides[-1]), stride)
        return Letterbox(frame, stride, not settings.rect, "RTDETRDetectionModel" in self._classes)

    @property
    def channels(self) -> int:
        """3, unless the YAML of a grey or multispectral model says otherwise."""
        description = getattr(self.model, "yaml", {})
        return description.get("channels", description.get("ch", 3))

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
        """Turn what a `YOLO` object is called on into a batch, as its predictor does."""
        if self._as_given or self._training:
            return call
        source, weight = source_of(call), first_float_weight(self.model)
        if isinstance(source, Image.Image):
            source = self.prepare(source, resize=True)[None]
        return Call(source.to(weight.device, weight.dtype))

    def trainable_batch(self, call: Call) -> Call:
        (one,) = call.args
        return self.batch([call, Call(one | {"img": one["img"].flip(-1)})])

    def batch(self, calls: Sequence[Call]) -> Call:
        """Pad to the largest image, as the validator does. `batch_idx` is each object's image."""
        numbered = []
        for index, call in enumerate(calls):
            if isinstance(one := call.args[0], dict) and "batch_idx" in one:
                call = Call(one | {"batch_idx": one["batch_idx"] + index})
            numbered.append(call)
        return super().batch(numbered)

    def recipe(self) -> Recipe:
        return recipe_of(self.model, self._task, side=max(self._letterbox.frame))

    # ---- running it

    def adjust(self, mode: str, shape: Size | None) -> None:
        """Give the model the prompt's classes, and the attributes that its trainer would set."""
        from ultralytics.utils import IterableSimpleNamespace

        model = self.model
        if self.prompt:
            set_classes(model, len(self.prompt))
        model.args = IterableSimpleNamespace(**arguments_of(model))
        if hasattr(model.model[-1], "nc"):
            model.nc = model.model[-1].nc

    def notes_on(self, data: ReportData) -> list[str]:
        on_text = [_NO_TEXT_ENCODER] if self.takes_prompt else []
        if data.training:
            return [_FUSED_IN_TRAINING, *on_text] if _is_fused(self.model) else on_text
        head = self.model.model[-1]
        has_both_heads = all(getattr(head, name, None) for name in ("cv2", "one2one_cv2"))
        if_fused = _HALF_FUSED if has_both_heads else _FUSED
        on_masks = [_NO_MASKS] if self._task == "segment" else []
        return [if_fused if _is_fused(self.model) else _UNFUSED, *on_masks, *on_text]


def _is_fused(network: Any) -> bool:
    """Whether batch norm is folded in. Older versions' own test is misled by unfoldable norms."""
    return not any(hasattr(m, "bn") and hasattr(m, "forward_fuse") for m in network.modules())


def _unfreeze(network: Any, freeze: int | list[int]) -> Any:
    """Make all layers but `freeze` trainable, as the trainer does. Saving or fusing froze them."""
    layers = range(freeze) if isinstance(freeze, int) else freeze
    frozen = tuple(f"model.{layer}." for layer in layers)
    for name, parameter in network.named_parameters():
        is_fixed = ".dfl" in name or not parameter.is_floating_point()
        parameter.requires_grad_(not (is_fixed or name.startswith(frozen)))
    return network
