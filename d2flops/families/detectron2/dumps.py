"""The `config.yaml` of a training run, filled by another detectron2 and by its script."""

from collections.abc import Iterator, Mapping
from typing import Any

from d2flops.errors import InputError

# Whatever they hold, it is about training or data, and not about the model.
_BESIDE_THE_MODEL = ("SOLVER.", "DATALOADER.", "DATASETS.", "FLOAT32_PRECISION")
# Later keys that change the model only when they are on, and those that depend on the first.
_SWITCHES = ("MODEL.ROI_BOX_HEAD.USE_FED_LOSS", "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE")
_BEHIND_A_SWITCH = "MODEL.ROI_BOX_HEAD.FED_LOSS_"


def make_room_for(cfg: Any, loaded: Mapping[str, Any]) -> list[str]:
    """Let `cfg` take the file's harmless keys that it lacks. Returns those keys."""
    return list(_make_room(cfg, loaded, ""))


def _make_room(node: Any, loaded: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for name, value in loaded.items():
        key = f"{prefix}{name}"
        is_harmless = key.startswith(_BESIDE_THE_MODEL)
        if name not in node:
            if key in _SWITCHES and value:
                raise InputError(
                    f"The config turns {key} on, which changes the model, and this detectron2 "
                    "lacks it. Install detectron2 from its git main."
                )
            if is_harmless or key in _SWITCHES or key.startswith(_BEHIND_A_SWITCH):
                node[name] = type(node)(new_allowed=True) if isinstance(value, Mapping) else None
                yield key
        elif isinstance(node[name], Mapping):
            if isinstance(value, Mapping):
                yield from _make_room(node[name], value, f"{key}.")
        elif _was_set_by_a_script(node[name], value, is_harmless):
            node[name] = None  # which yacs lets any value replace


def _was_set_by_a_script(default: Any, value: Any, is_harmless: bool) -> bool:
    """yacs checks a value's type in a file, but not in `cfg.INPUT.MIN_SIZE_TRAIN = 800`."""
    if isinstance(default, tuple | list) and isinstance(value, tuple | list):
        return False
    numeric = (int, float, tuple, list)
    are_numbers = isinstance(default, numeric) and isinstance(value, numeric)
    return type(default) is not type(value) and (is_harmless or are_numbers)
