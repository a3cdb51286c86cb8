"""Loading a checkpoint into a model, and saying how well it fitted."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from d2flops.errors import InputError, first_line
from d2flops.families.unpickling import PickledArray, unpickle

_CONTAINERS = ("model", "state_dict", "model_state", "model_state_dict", "blobs", "net", "module")
_PREFIXES = ("", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module.", "model.")
_OR_TRUST = "If you trust its author, `trust_checkpoint=True` uses pickle, which can run code."


@dataclass(frozen=True)
class Weights:
    """Where a model's weights came from."""

    description: str = "random"
    #: Every parameter was loaded, so that the filters see meaningful scores.
    trained: bool = False
    #: The user's own code built the model, and may have loaded weights itself.
    from_user_code: bool = False
    #: Warnings for the report, on how well a checkpoint fitted.
    notes: tuple[str, ...] = ()


@dataclass
class Checkpoint:
    """A checkpoint file, read."""

    path: Path
    #: All that the file holds.
    content: Any
    #: The state dict that was found in it.
    tensors: dict[str, torch.Tensor]


def _read(path: Path, trusted: bool) -> Any:
    if not path.is_file():
        raise InputError(f"There is no checkpoint file {path}. Check the path.")
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        return unpickle(path, trusted)
    except Exception as error:
        advice = "Check that the file is whole." + f" {_OR_TRUST}" * (not trusted)
        raise InputError(
            f"Cannot read the checkpoint {path}: {first_line(error)}. {advice}"
        ) from error


def _tensors(content: Any) -> dict[str, torch.Tensor]:
    if isinstance(content, nn.Module):
        return content.state_dict()
    if not isinstance(content, Mapping):
        return {}
    for key in _CONTAINERS:
        if found := _tensors(content.get(key)):
            return found
    tensors = {}
    for key, value in content.items():
        value = value.array if isinstance(value, PickledArray) else value
        if isinstance(value, np.ndarray | torch.Tensor) and not str(key).endswith("_momentum"):
            tensors[str(key)] = torch.as_tensor(value)
    return tensors


def read_checkpoint(path: Path, trusted: bool) -> Checkpoint:
    content = _read(path, trusted)
    tensors = _tensors(content)
    if not tensors:
        advice = "Save model.state_dict() in it." + f" {_OR_TRUST}" * (not trusted)
        raise InputError(f"The checkpoint {path} holds no state dict. {advice}")
    return Checkpoint(path, content, tensors)


def load_tensors(model: nn.Module, tensors: dict[str, torch.Tensor], path: Path) -> Weights:
    """Load those that match by name and shape. `path` is the file that they came from."""
    wanted = model.state_dict()

    def matching(prefix: str) -> OrderedDict[str, torch.Tensor]:
        return OrderedDict(
            (key, tensors[prefix + key])
            for key, slot in wanted.items()
            if prefix + key in tensors
            and tensors[prefix + key].shape == getattr(slot, "shape", None)
        )

    matched = max(map(matching, _PREFIXES), key=len)
    if not matched:
        raise InputError(
            f"The checkpoint {path} matches no key of the model: it has {next(iter(tensors))!r}, "
            f"the model has {next(iter(wanted), None)!r}. Use the checkpoint of this model."
        )
    # Without the modules' versions, their loaders would convert keys as if from an old format.
    vars(matched)["_metadata"] = getattr(wanted, "_metadata", None)
    model.load_state_dict(matched, strict=False)
    every = dict(model.named_parameters(remove_duplicate=False))
    loaded = {id(every[key]) for key in matched if key in every}
    missing = [name for name, weight in model.named_parameters() if id(weight) not in loaded]
    description = f"{path}: {len(matched)} of {len(wanted)} keys matched"
    if missing:
        description += f"; {len(missing)} parameters stay random, from {missing[0]}"
    return Weights(description, trained=not missing)
