"""`hf:REPO_OR_FOLDER`."""

import inspect
from functools import cache
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from d2flops.errors import InputError, UnknownNameError, first_line, suggestion
from d2flops.runtime.call import Call
from d2flops.sources.data.pictures import Size
from d2flops.sources.data.targets import Targets
from d2flops.sources.models.subject import ModelOptions, Subject, building, require
from d2flops.sources.models.weights import Weights

_TASKS = ("ObjectDetection", "UniversalSegmentation", "SemanticSegmentation", "ImageClassification")


class TransformersSubject(Subject):
    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model)
        self._arguments = inspect.signature(model.forward).parameters
        if "pixel_values" not in self._arguments:
            raise InputError(
                f"{type(model).__name__} takes no images. Count it with d2flops.analyze."
            )
        self._config = model.config
        self._processor = processor or _default_processor(model.config)
        self._input_size = cache(lambda size: self.prepare(Image.new("RGB", size[::-1])).shape[1:])
        self.takes_targets = "mask_labels" in self._arguments or type(model).__name__.endswith(
            _TASKS
        )
        if self._processor is None:
            self.notes.append("The model has no image processor, so images keep their own size.")

    def input_size(self, original: Size) -> Size:
        height, width = self._input_size(original)
        return height, width

    def prepare(self, image: Image.Image) -> torch.Tensor:
        if self._processor is None:
            return super().prepare(image)
        steps = ("do_resize", "do_center_crop", "do_pad") if self.shape else ()
        skipped = {step: False for step in steps if getattr(self._processor, step, None)}
        return self._processor(images=image, return_tensors="pt", **skipped)["pixel_values"][0]

    def call(self, image: torch.Tensor, original: Size, targets: Targets | None) -> Call:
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


def _default_processor(config: Any) -> Any:
    """The image processor of the model's type, with its default sizes."""
    import transformers

    try:
        classes = transformers.IMAGE_PROCESSOR_MAPPING[type(config)]
    except KeyError:
        return None
    choices = classes.values() if isinstance(classes, dict) else classes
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


def load_transformers(name: str, options: ModelOptions) -> Subject:
    transformers = require("transformers", f"hf:{name}", "Run `pip install transformers timm`.")
    folder = Path(name).expanduser()
    if not folder.is_dir() and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
        raise InputError(f"There is no folder {name}. Check the path after hf:.")
    source = str(folder) if folder.is_dir() else name
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load hf:{name}: {first_line(error)}") from error
    for key, value in options.keywords().items():
        if not hasattr(config, key):
            raise UnknownNameError(
                f"The config has no key {key}.{suggestion(key, config.to_dict())}"
            )
        setattr(config, key, value)
    if getattr(config, "use_pretrained_backbone", False):
        config.use_pretrained_backbone = False
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError):
        processor = None
    cls = _model_class(transformers, config)
    has_weights = not folder.is_dir() or any([*folder.glob("*.safetensors"), *folder.glob("*.bin")])
    if not has_weights or options.weights or not (options.needs_values or options.pretrained):
        with building(options):
            return TransformersSubject(cls(config), processor)
    try:
        model, loading = cls.from_pretrained(
            source, config=config, output_loading_info=True, ignore_mismatched_sizes=True
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot load the weights of hf:{name}: {first_line(error)}") from error
    subject = TransformersSubject(model, processor)
    missing = {*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}
    keys = len(model.state_dict())
    trained = missing.isdisjoint(dict(model.named_parameters()))
    subject.weights = Weights(f"{name}: {keys - len(missing)} of {keys} keys matched", trained)
    return subject
