"""Reading and overriding a config, with no backbone downloaded, and finding its model's class."""

import inspect
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from d2flops.errors import InputError, explained, suggestion
from d2flops.families.family import unknown_key
from d2flops.families.transformers.hub import hub_closed

# A config makes its `backbone_config` of these as it is read, and then never looks at them again.
_BACKBONE_KEYS = ("backbone", "backbone_kwargs", "dilation", "use_timm_backbone")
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


def read_config(source: str, overrides: dict[str, Any]) -> Any:
    """Read the config of a folder or a repository, and apply `overrides`, by dotted keys."""
    early = {key: value for key, value in overrides.items() if key in _BACKBONE_KEYS}
    with explained(f"Cannot load hf:{source}"):  # each version has its own errors for bad values
        config = _read(source, early)
        for key in early:
            _require_an_effect(source, config, early, key)
    for key, value in overrides.items():
        if key not in early:
            _override(config, key, value)
    fetch_no_backbone(config)
    return config


def _read(source: str, backbone_overrides: dict[str, Any]) -> Any:
    """Read a config. A backbone that it only names is resolved without asking the hub about it."""
    import transformers

    values, _ = transformers.PretrainedConfig.get_config_dict(source)
    values |= backbone_overrides
    name, kind = values.get("backbone"), values.get("model_type")
    names_a_backbone = isinstance(name, str) and not values.get("backbone_config")
    if not (names_a_backbone or backbone_overrides) or kind not in transformers.CONFIG_MAPPING:
        with hub_closed():  # the file is in the cache by now
            return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    cls, arguments = transformers.CONFIG_MAPPING[kind], values.get("backbone_kwargs") or {}
    if "/" in (name or ""):
        backbone = _backbone_config(name, source, arguments)
    else:
        try:
            with hub_closed():
                return cls.from_dict(dict(values))
        except ConnectionError:  # it asked the hub whether a name of timm's is a repository
            backbone = transformers.TimmBackboneConfig(backbone=name, **arguments)
    unnamed = {"backbone": None, "backbone_kwargs": None, "use_pretrained_backbone": False}
    return cls.from_dict(
        values | unnamed | {"use_timm_backbone": False, "backbone_config": backbone.to_dict()}
    )


def _require_an_effect(source: str, config: Any, overrides: dict[str, Any], key: str) -> None:
    """Refuse an override that leaves the backbone as it was, as with a saved `backbone_config`."""
    without = _read(source, {other: overrides[other] for other in overrides.keys() - {key}})
    backbones = [getattr(one, "backbone_config", None) for one in (config, without)]
    if backbones[0] is None or backbones[1] is None:  # transformers 4 reads the keys as it builds
        _existing(without, key, key)
    elif backbones[0].to_dict() == backbones[1].to_dict():
        raise InputError(
            f"Overriding {key} does not change the backbone of hf:{source}. Leave it out, or "
            "override a key under backbone_config, such as backbone_config.output_stride."
        )


def _backbone_config(name: str, source: str, arguments: dict[str, Any]) -> Any:
    """The config of a backbone that is a repository. It is downloaded unless `source` is local."""
    import transformers

    try:
        return transformers.AutoConfig.from_pretrained(
            name, local_files_only=Path(source).is_dir(), trust_remote_code=False, **arguments
        )
    except OSError as error:
        raise InputError(
            f"Cannot load hf:{source}: its backbone is the repository {name}, whose config is not "
            f"on this machine. Run `hf download {name} config.json`, or write it under "
            '"backbone_config".'
        ) from error


def _override(config: Any, key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for parent in parents:
        config = _existing(config, parent, key)
    _existing(config, last, key)
    try:
        setattr(config, last, value)
    except Exception as error:  # a config checks the type of each value
        raise InputError(f"The config's {key} cannot be {value!r}. Use another value.") from error


def _existing(config: Any, name: str, key: str) -> Any:
    if not hasattr(config, name):
        raise unknown_key(key, suggestion(name, getattr(config, "__dict__", ())))
    return getattr(config, name)


def fetch_no_backbone(config: Any) -> None:
    """Keep transformers 4 from downloading a backbone's weights as it builds the model."""
    if getattr(config, "use_pretrained_backbone", False):
        config.use_pretrained_backbone = False
    for value in vars(config).values():
        if hasattr(value, "model_type"):
            fetch_no_backbone(value)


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
