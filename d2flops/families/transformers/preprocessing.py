"""From an image to `pixel_values`, at a size that the model can run at.

The model's own image processor does that. Without one, its type's default processor does. If the
config demands a size that the processor would not give, images are first resized to that.
"""

import inspect
from functools import reduce
from typing import Any, NamedTuple

import torch
from PIL import Image

from d2flops.data.dataset import Size, padded
from d2flops.families.subject import unit_tensor
from d2flops.families.transformers.hub import without_class_names

# Where a detector's config fixes the size, as its position embeddings or its anchors have it.
_FIXING_KEYS = (
    "image_size",
    "vision_config.image_size",
    "vision_config.backbone_config.image_size",
    "prompt_encoder_config.image_size",
    "anchor_image_size",
)
_CLASSIFIERS_OF_ONE_SIZE = ("vit", "deit", "beit", "swin")
# Its `image_size` is only that of the position embeddings, which it interpolates.
_ANY_SIZE = ("yolos",)
_RESIZING_STEPS = ("do_resize", "do_center_crop", "do_pad")
# These types' published models use another type's processor, but transformers lists none for them.
_PROCESSOR_TYPES = {"d_fine": "rt_detr", "rt_detr_v2": "rt_detr", "dab-detr": "detr"}
_WIDE_AND_TALL = ((48, 64), (64, 48))


class ConfigSize(NamedTuple):
    """A config's image size, and which others its model can run at."""

    size: Size
    #: The model cannot run at any other.
    is_fixed: bool = False
    #: What the sides of any other size must be a multiple of.
    multiple: int = 1


def config_size(config: Any, is_a_detector: bool) -> ConfigSize | None:
    """The size that a config was made for, or None if the model takes any."""
    if not is_a_detector:
        size = _size_at(config, "image_size")
        return ConfigSize(size) if size and config.model_type in _CLASSIFIERS_OF_ONE_SIZE else None
    if config.model_type in _ANY_SIZE:
        return None
    if config.model_type == "omdet-turbo":  # only a backbone of timm's is built for one size
        side = getattr(config.backbone_config, "img_size", None)
        size = (side, side) if side else _size_at(config, "image_size")
        return size and ConfigSize(size, is_fixed=side is not None)
    keys = (key for key in _FIXING_KEYS if _declares(config, key.partition(".")[0]))
    if size := next(filter(None, (_size_at(config, key) for key in keys)), None):
        return ConfigSize(size, is_fixed=True)
    # A ViT that cuts its patches into a fixed number of windows, as in LW-DETR and RF-DETR.
    backbone = getattr(config, "backbone_config", None)
    windows = getattr(backbone, "num_windows_side", None) or getattr(backbone, "num_windows", None)
    size, patch = _size_at(backbone, "image_size"), _size_at(backbone, "patch_size")
    if windows and size and patch:
        return ConfigSize(padded(size, windows * patch[0]), multiple=windows * patch[0])
    return None


def _declares(config: Any, key: str) -> bool:
    """Whether the config's class has a key. An instance keeps any saved key, even if unread."""
    cls = type(config)
    return hasattr(cls, key) or key in inspect.signature(cls.__init__).parameters


def _size_at(config: Any, key: str) -> Size | None:
    value = reduce(lambda holder, name: getattr(holder, name, None), key.split("."), config)
    if isinstance(value, int):
        return value, value
    return (value[0], value[-1]) if isinstance(value, list | tuple) and value else None


class ImageProcessing:
    """Prepares images for one model. `own_processor` is its saved processor, or None."""

    def __init__(self, config: Any, own_processor: Any, wanted: ConfigSize | None) -> None:
        self._processor = own_processor or _default_processor(config)
        self._sizes: dict[Size, Size] = {}
        #: EoMT's processor may cut an image into overlapping squares. `prepare` does not.
        self.splits = bool(getattr(self._processor, "do_split_image", False))
        self._whole = {"do_split_image": False} if self.splits else {}
        #: The size of every image, where the processor's own resizing will not do.
        self._forced: Size | None = None
        #: How images are resized, if that is not by the model's own processor.
        self.assumed = ""
        if wanted and not (own_processor and self._suits(wanted)):
            self._forced = wanted.size
            why = "the processor's does not fit" if own_processor else "the model has no processor"
            self.assumed = f"to the config's size, {wanted.size[0]}x{wanted.size[1]}, as {why}"
        elif self._processor is not None and own_processor is None:
            name = type(self._processor).__name__.removesuffix("Pil").removesuffix("Fast")
            self.assumed = f"by {name}'s defaults, as the model has no processor"
        #: False if images keep their own size.
        self.resizes = self._processor is not None or self._forced is not None

    def _suits(self, wanted: ConfigSize) -> bool:
        """Whether the processor gives sizes that the model can run at."""
        sizes = list(map(self._processed_size, _WIDE_AND_TALL))
        if self.splits:
            return all(min(size) == min(wanted.size) for size in sizes)
        return all(
            size == (wanted.size if wanted.is_fixed else padded(size, wanted.multiple))
            for size in sizes
        )

    def prepare(self, image: Image.Image, resize: bool) -> torch.Tensor:
        if resize and self._forced:
            image, resize = image.resize(self._forced[::-1], Image.Resampling.BILINEAR), False
        if self._processor is None:
            return unit_tensor(image)
        steps = () if resize else _RESIZING_STEPS
        skipped = {step: False for step in steps if getattr(self._processor, step, None)}
        return self._processed(image, **skipped)

    def _processed(self, image: Any, **settings: Any) -> torch.Tensor:
        made = self._processor(images=image, return_tensors="pt", **self._whole, **settings)
        return made["pixel_values"][0]

    def input_size(self, original: Size) -> Size:
        if self._forced or self._processor is None:
            return self._forced or original
        if original not in self._sizes:
            self._sizes[original] = self._processed_size(original)
        return self._sizes[original]

    def _processed_size(self, original: Size) -> Size:
        image = self._without_pixels(original)
        if image is None:
            image = self._processed(Image.new("RGB", original[::-1]))
        return image.shape[-2], image.shape[-1]

    def _without_pixels(self, original: Size) -> torch.Tensor | None:
        """Process an image on the meta device, which is quick. None if the processor cannot."""
        if getattr(self._processor, "backend", None) != "torchvision":
            return None
        image = torch.empty(3, *original, dtype=torch.uint8, device="meta")
        try:
            return self._processed(
                image, do_rescale=False, do_normalize=False, input_data_format="channels_first"
            )
        except (RuntimeError, TypeError):  # it looks at the pixels
            return None


def _default_processor(config: Any) -> Any:
    """The image processor of the model's type, with its default sizes."""
    import transformers

    mapping, kind = transformers.IMAGE_PROCESSOR_MAPPING, type(config)
    if kind not in mapping and config.model_type in _PROCESSOR_TYPES:
        kind = transformers.CONFIG_MAPPING[_PROCESSOR_TYPES[config.model_type]]
    if kind not in mapping:
        return None
    classes = mapping[kind]
    choices = classes.values() if isinstance(classes, dict) else classes
    choices = [choices] if isinstance(choices, type) else choices
    with without_class_names(config) as arguments:
        return next(filter(None, choices))(**arguments)
