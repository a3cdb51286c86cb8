"""`hf:REPO_OR_FOLDER`."""

import copy
from collections.abc import Hashable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from d2flops.anatomy import Anatomy
from d2flops.data.pictures import Size, padded
from d2flops.data.targets import Targets
from d2flops.errors import InputError, UnknownNameError, first_line, require, suggestion
from d2flops.families.base import BuildOptions, Family
from d2flops.families.building import building
from d2flops.families.checkpoint_loading import judge, load_checkpoint
from d2flops.families.checkpoints import Checkpoint, Tensors
from d2flops.families.layouts import Layout, anatomy_by_names
from d2flops.families.stock import Library
from d2flops.families.strides import LAST_STRIDE, FineStrides
from d2flops.families.subject import Subject
from d2flops.recording.entries import Entry, InputSize
from d2flops.runtime.call import Call, argument_names, first_float_weight

# Mask2Former and its kin. DETR and its kin have the usual names.
LAYOUTS = [Layout(r"pixel_level_module\.encoder", "pixel_level_module")]
_STOCK_DETR = Library(
    "transformers.models.detr",
    "transformers.models.resnet",
    "transformers.activations",
    "timm.models.resnet",
    "timm.models._features",
    "timm.layers.format",
)
_TASKS = ("ObjectDetection", "UniversalSegmentation", "SemanticSegmentation", "ImageClassification")


class TransformersSubject(Subject):
    """A model that takes `pixel_values`. Without a processor, its type's default one applies."""

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model)
        self._arguments, self._config = argument_names(model), model.config
        if processor is not None:
            self._processor = processor
        self._sizes: dict[Size, Size] = {}
        has_a_task = type(model).__name__.endswith(_TASKS)
        self.takes_targets = has_a_task or "mask_labels" in self._arguments

    @cached_property
    def _processor(self) -> Any:
        return _default_processor(self._config)

    @cached_property
    def anatomy(self) -> Anatomy:
        """A DETR's encoder, or Mask2Former's pixel decoder, is the neck."""
        return anatomy_by_names(self.model, LAYOUTS, ["labels", "mask_labels", "pixel_mask"])

    def resizing_notes(self) -> list[str]:
        if self._processor is not None:
            return []
        return ["The model has no image processor, so images keep their own size."]

    def input_size(self, original: Size) -> Size:
        if original not in self._sizes:
            self._sizes[original] = self._size_without_pixels(original) or super().input_size(
                original
            )
        return self._sizes[original]

    def _size_without_pixels(self, original: Size) -> Size | None:
        """A processor that works on tensors can resize one on the meta device, which is quick."""
        if getattr(self._processor, "backend", None) != "torchvision":
            return None
        image = torch.empty(3, *original, dtype=torch.uint8, device="meta")
        only_resizing = {
            "do_rescale": False,
            "do_normalize": False,
            "input_data_format": "channels_first",
        }
        try:
            made = self._processor(images=image, return_tensors="pt", **only_resizing)
        except (RuntimeError, TypeError):  # it looks at the pixels
            return None
        height, width = made["pixel_values"].shape[-2:]
        return height, width

    @cached_property
    def _fine_strides(self) -> FineStrides | None:
        """For a stock DETR. It pads nothing, but its transformer sees only the last stride."""
        names = ("DetrModel", "DetrForObjectDetection")
        if type(self.model).__name__ not in names or not _STOCK_DETR.made_all_of(self.model):
            return None
        weight = first_float_weight(self.model)
        return FineStrides(
            self.runnable,
            lambda size: self.call(
                torch.zeros(self.channels, *size).to(weight.device, weight.dtype), size, None
            ),
        )

    def cost_key(self, original: Size) -> Hashable:
        size = self.input_size(original)  # the model sees nothing of the original
        return padded(size, LAST_STRIDE) if self._fine_strides else size

    def size_entries(self, original: Size) -> tuple[Entry, ...]:
        size = self.input_size(original)
        return (InputSize(*size), *self._fine_strides.charges(size)) if self._fine_strides else ()

    def prepare(self, image: Image.Image, resize: bool) -> torch.Tensor:
        if self._processor is None:
            return super().prepare(image, resize)
        steps = () if resize else ("do_resize", "do_center_crop", "do_pad")
        skipped = {step: False for step in steps if getattr(self._processor, step, None)}
        return self._processor(images=image, return_tensors="pt", **skipped)["pixel_values"][0]

    def call(self, image: torch.Tensor, original: Size, targets: Targets | None) -> Call:
        if "pixel_values" not in self._arguments:
            raise InputError(
                f"{type(self.model).__name__} takes no images. Count it with d2flops.analyze."
            )
        labels = {} if targets is None else self._labels(targets)
        return Call(pixel_values=image[None], **labels)

    def _labels(self, targets: Targets) -> dict[str, Any]:
        task, classes = type(self.model).__name__, self._config.num_labels
        labels = targets.labels(classes)
        if "mask_labels" in self._arguments:
            return {"mask_labels": [targets.masks().float()], "class_labels": [labels]}
        if task.endswith("SemanticSegmentation"):
            return {"labels": targets.label_map(classes)[None]}
        if task.endswith("ImageClassification"):
            return {"labels": torch.zeros(1, dtype=torch.int64)}
        boxes = targets.centred_boxes() / torch.tensor(targets.size[::-1] * 2)
        return {"labels": [{"class_labels": labels, "boxes": boxes}]}

    def load(self, checkpoint: Checkpoint) -> None:
        self.weights = load_checkpoint(self.model, checkpoint, self._converted)

    def _converted(self, tensors: Tensors) -> Tensors:
        """transformers renames keys only as it builds a model, so have it build a second one."""
        config = copy.deepcopy(self._config)
        _fetch_no_backbone(config)
        model, missing, left_over = _pretrained(type(self.model), None, config, state_dict=tensors)
        loaded = {key: value for key, value in model.state_dict().items() if key not in missing}
        # The user's code may have changed layers that the config knows nothing of.
        as_named = {key: tensors[key] for key in tensors.keys() & self.model.state_dict()}
        return dict.fromkeys(left_over, torch.empty(0)) | as_named | loaded


def _default_processor(config: Any) -> Any:
    """The image processor of the model's type, with its default sizes."""
    import transformers

    try:
        classes = transformers.IMAGE_PROCESSOR_MAPPING[type(config)]
    except KeyError:
        return None
    choices = classes.values() if isinstance(classes, dict) else classes
    choices = [choices] if isinstance(choices, type) else choices
    side = getattr(config, "image_size", None)
    processor = next(filter(None, choices))()
    if isinstance(side, int) and type(config).model_type in ("vit", "deit", "beit", "swin"):
        processor = type(processor)(size={"height": side, "width": side}, do_center_crop=False)
    return processor


def _model_class(transformers: Any, config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    mappings = (
        transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING,
        transformers.MODEL_FOR_UNIVERSAL_SEGMENTATION_MAPPING,
        transformers.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING,
        transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    )
    mapping = next((m for m in mappings if type(config) in m), transformers.MODEL_MAPPING)
    found = mapping[type(config)]
    return found[0] if isinstance(found, tuple) else found


class Transformers(Family):
    """The image models of Hugging Face's hub, or of a folder in its layout."""

    prefix = "hf"
    libraries = ("transformers",)

    def build(self, name: str, options: BuildOptions) -> Subject:
        transformers = require("transformers", f"hf:{name}", "Run `pip install transformers timm`.")
        folder = Path(name).expanduser()
        if not folder.is_dir() and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
            raise InputError(f"There is no folder {name}. Check the path after hf:.")
        source = str(folder) if folder.is_dir() else name
        config, processor = _config(transformers, source, options), _processor(transformers, source)
        cls = _model_class(transformers, config)
        has_weights = not folder.is_dir() or [*folder.glob("*.safetensors"), *folder.glob("*.bin")]
        if not has_weights or options.weights or not (options.needs_values or options.pretrained):
            with building(options):
                return TransformersSubject(cls(config), processor)
        try:
            model, missing, left_over = _pretrained(cls, source, config)
        except (OSError, ValueError, RuntimeError) as error:
            cause = first_line(error)
            raise InputError(f"Cannot load the weights of hf:{source}: {cause}") from error
        subject = TransformersSubject(model, processor)
        subject.weights = judge(model, source, missing, left_over)
        return subject

    def adopt(self, model: nn.Module) -> Subject | None:
        is_transformers = any(c.__module__.startswith("transformers.") for c in type(model).__mro__)
        return TransformersSubject(model) if is_transformers and hasattr(model, "config") else None


def _config(transformers: Any, source: str, options: BuildOptions) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load hf:{source}: {first_line(error)}") from error
    for key, value in options.keywords().items():
        if not hasattr(config, key):
            hint = suggestion(key, config.to_dict())
            raise UnknownNameError(f"The config has no key {key}.{hint}")
        setattr(config, key, value)
    _fetch_no_backbone(config)
    return config


def _fetch_no_backbone(config: Any) -> None:
    if getattr(config, "use_pretrained_backbone", False):
        config.use_pretrained_backbone = False


def _processor(transformers: Any, source: str) -> Any:
    try:
        return transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError):
        return None


def _pretrained(
    cls: Any, source: str | None, config: Any, **keywords: Any
) -> tuple[nn.Module, set[str], list[str]]:
    """The loaded model, its keys that were missing, and those that were left over."""
    model, loading = cls.from_pretrained(
        source, config=config, output_loading_info=True, ignore_mismatched_sizes=True, **keywords
    )
    # transformers 4 lists the keys alone, and 5 gives each with its two shapes.
    resized = (key if isinstance(key, str) else key[0] for key in loading["mismatched_keys"])
    return model, {*loading["missing_keys"], *resized}, sorted(loading["unexpected_keys"])


FAMILY = Transformers()
