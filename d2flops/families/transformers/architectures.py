"""Which class of transformers a config stands for, and which classes are detectors."""

import inspect
from functools import cache
from typing import Any

from torch import nn

from d2flops.errors import InputError

# In the order in which they are tried for a config that names no class.
_DETECTION_TASKS = (
    "OBJECT_DETECTION",
    "ZERO_SHOT_OBJECT_DETECTION",
    "UNIVERSAL_SEGMENTATION",
    "INSTANCE_SEGMENTATION",
    "IMAGE_SEGMENTATION",  # panoptic
    "MASK_GENERATION",
)
_OTHER_TASKS = ("SEMANTIC_SEGMENTATION", "IMAGE_CLASSIFICATION")
# SAM 3 finds every instance of a text, but is in the mapping of no task.
_UNLISTED_DETECTORS = ("sam3", "sam3_lite_text")


def _class_names(task: str = "") -> dict[str, str]:
    """A task's class name for each model type. Without a task, those of the bare models."""
    from transformers.models.auto import modeling_auto

    mapping = f"MODEL_FOR_{task}_MAPPING_NAMES" if task else "MODEL_MAPPING_NAMES"
    names = getattr(modeling_auto, mapping, {})
    return {kind: name if isinstance(name, str) else name[0] for kind, name in names.items()}


@cache
def detectors() -> list[tuple[str, str]]:
    """The model type and the class name of each detector in the installed version."""
    listed = [pair for task in _DETECTION_TASKS for pair in _class_names(task).items()]
    unlisted = [pair for pair in _class_names().items() if pair[0] in _UNLISTED_DETECTORS]
    return list(dict.fromkeys([*listed, *unlisted]))


def library_class(model: nn.Module) -> Any:
    """The model's class, or the one of transformers that the user's class extends."""
    layers = (cls for cls in type(model).__mro__ if issubclass(cls, nn.Module))
    return next((cls for cls in layers if cls.__module__.startswith("transformers.")), None)


def is_a_detector(model: nn.Module) -> bool:
    cls = library_class(model)
    return cls is not None and any(cls.__name__ == name for _, name in detectors())


def model_class(config: Any) -> Any:
    """The class that a config names in `architectures`.

    If it names none, or one that needs a video, this is its model type's class for one image.
    """
    import transformers

    for name in config.architectures or ():
        if hasattr(transformers, name) and not _runs_in_a_session(getattr(transformers, name)):
            return getattr(transformers, name)
    kind = (getattr(config, "detector_config", None) or config).model_type
    others = (pair for task in (*_OTHER_TASKS, "") for pair in _class_names(task).items())
    for listed, name in (*detectors(), *others):
        if listed == kind:
            return getattr(transformers, name)
    raise InputError(f'transformers has no model for a {kind} config. Name one in "architectures".')


def _runs_in_a_session(cls: Any) -> bool:
    return "inference_session" in inspect.signature(cls.forward).parameters
