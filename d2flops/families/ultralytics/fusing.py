"""A network in the form that is deployed or trained."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

from d2flops.errors import InputError, UnknownNameError, first_line, suggestion

_LARGEST_SIDE = 1 << 16


@dataclass(frozen=True)
class Usage:
    """The overrides that say how a network is run, with the names of Ultralytics' arguments."""

    #: Fold batch norm in and drop training-only branches, for inference.
    fuse: bool = True
    #: None is the size that it was trained at, or else the default one.
    imgsz: int | list[int] | None = None
    #: Pad an image only to the next multiple of the stride.
    rect: bool = True
    #: For training: how many of the first layers are frozen, or their numbers.
    freeze: int | list[int] = 0

    @classmethod
    def among(cls, overrides: Mapping[str, Any], others: Collection[str] = ()) -> "Usage":
        """`others` are the keys that the caller takes itself."""
        own = [field.name for field in fields(cls)]
        for key in overrides:
            if key not in (*own, *others):
                hint = suggestion(key, [*own, *others]) or f" It has {', '.join([*own, *others])}."
                raise UnknownNameError(f"This Ultralytics model has no setting {key!r}.{hint}")
        return cls(**{key: overrides[key] for key in own if key in overrides})

    def __post_init__(self) -> None:
        for name, value in {"fuse": self.fuse, "rect": self.rect}.items():
            if not isinstance(value, bool):
                raise InputError(f"The override {name} is {value!r}. Use True or False.")
        if self.imgsz is not None:
            sides = as_list(self.imgsz)
            if len(sides) not in (1, 2) or not _are_whole(sides, range(1, _LARGEST_SIDE)):
                raise InputError(f"The override imgsz is {self.imgsz!r}. Use 640 or [480,640].")
        if not _are_whole(as_list(self.freeze), range(_LARGEST_SIDE)):
            raise InputError(f"The override freeze is {self.freeze!r}. Use 10 or [0,1,2].")


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _are_whole(values: list[Any], allowed: range) -> bool:
    return all(type(value) is int and value in allowed for value in values)


def _copy_of(network: Any) -> Any:
    """Without the CLIP model that YOLO-World may keep from `set_classes`. No image reaches it."""
    return copy.deepcopy(network, {id(getattr(network, "clip_model", None)): None})


def as_deployed(network: Any, freeze: int | list[int]) -> Any:
    """As its predictor has it."""
    try:
        return _thaw(_copy_of(network).eval().fuse(verbose=False), freeze)
    except Exception as error:
        raise InputError(
            f"Ultralytics cannot fuse this model: {first_line(error).rstrip('.')}. "
            "Override fuse=False to count it as it is."
        ) from error


def is_fused(network: Any) -> bool:
    """Older versions' own test is misled by norms that cannot be folded."""
    return not any(hasattr(m, "bn") and hasattr(m, "forward_fuse") for m in network.modules())


def as_trained(network: Any, freeze: int | list[int]) -> Any:
    """As its trainer has it."""
    return _thaw(_copy_of(network).train(), freeze)


def _thaw(network: Any, freeze: int | list[int]) -> Any:
    """Saving and fusing freeze a network. Its trainer makes it trainable again, in this way."""
    layers = range(freeze) if isinstance(freeze, int) else freeze
    frozen = tuple(f"model.{layer}." for layer in layers)
    for name, parameter in network.named_parameters():
        is_fixed = ".dfl" in name or not parameter.is_floating_point()
        parameter.requires_grad_(not (is_fixed or name.startswith(frozen)))
    return network


def arguments_of(network: Any) -> dict[str, Any]:
    """The settings that it was built or trained with, over Ultralytics' defaults."""
    from ultralytics.utils import DEFAULT_CFG_DICT

    own = getattr(network, "args", {})
    return DEFAULT_CFG_DICT | (own if isinstance(own, dict) else vars(own))
