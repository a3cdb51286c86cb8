"""Reading a checkpoint file, and finding the state dicts in it."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from d2flops.errors import InputError, explained
from d2flops.families.checkpoints.unpickling import PickledArray, unpickle

Tensors = dict[str, torch.Tensor]

_QUERIES = ("", "matching_heuristics=True", "matching_heuristics=False")
_OR_TRUST = "If you trust its author, `trust_checkpoint=True` uses pickle, which can run code."


@dataclass
class StateDict:
    """One dict of tensors in a checkpoint."""

    #: The keys that lead to it, each followed by a dot.
    place: str
    tensors: Tensors
    #: The format that each module was saved in, if the file says.
    versions: dict[str, int] = field(default_factory=dict)


@dataclass
class Checkpoint:
    """A checkpoint file, read."""

    path: Path
    #: All that the file holds.
    content: Any
    state_dicts: list[StateDict]
    #: Its path ended in `?matching_heuristics=True`, detectron2's way to match keys by suffix.
    matching_heuristics: bool = False


def split_query(location: Path) -> tuple[Path, str]:
    """The file, and the options that follow a question mark in its name."""
    if "?" not in location.name or os.path.isfile(location):
        return location, ""
    name, _, query = location.name.rpartition("?")
    return location.parent / name, query


def checkpoint_file(location: Path) -> Path:
    """The file that a location names. Raises if it is missing, or has an unknown option."""
    path, query = split_query(location)
    if not os.path.isfile(path):
        raise InputError(f"There is no checkpoint file {path}. Check the path.")
    if query not in _QUERIES:
        raise InputError(f"{location} has an unknown option. Use ?{_QUERIES[1]}, or none.")
    return path


def read_checkpoint(location: Path, trusted: bool) -> Checkpoint:
    """Read a file and find its state dicts. Unless it is `trusted`, no code in it is run."""
    path, or_trust = checkpoint_file(location), "" if trusted else f" {_OR_TRUST}"
    advice = f"Check that the file is whole.{or_trust}"
    with explained(f"Cannot read the checkpoint {path}", advice):
        content = _read(path, trusted)
        state_dicts = list(_state_dicts(content, "", {}))
    if not state_dicts:
        raise InputError(
            f"The checkpoint {path} holds no state dict. Save model.state_dict() in it.{or_trust}"
        )
    return Checkpoint(path, content, state_dicts, split_query(location)[1] == _QUERIES[1])


def _read(path: Path, trusted: bool) -> Any:
    if path.suffix.lower() == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    return unpickle(path, trusted)


def _state_dicts(content: Any, place: str, seen: dict[int, Any]) -> Iterator[StateDict]:
    """Every dict with tensors under names, in the file's order, but for an optimizer's."""
    if not isinstance(content, nn.Module | Mapping | list | tuple) or id(content) in seen:
        return
    seen[id(content)] = content  # a pickle can hold itself
    if isinstance(content, nn.Module):
        content = content.state_dict()
    if isinstance(content, Mapping):
        children = {key: value for key, value in content.items() if isinstance(key, str)}
        if tensors := dict(_tensors(children)):
            yield StateDict(place, tensors, _versions(content))
    else:
        children = {str(number): value for number, value in enumerate(content)}
    for key, value in children.items():
        if not key.startswith("optimizer"):
            yield from _state_dicts(value, f"{place}{key}.", seen)


def _tensors(children: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in children.items():
        value = value.array if isinstance(value, PickledArray) else value
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            value = torch.as_tensor(value)
        if isinstance(value, torch.Tensor):
            yield key, value


def _versions(state_dict: Any) -> dict[str, int]:
    metadata = getattr(state_dict, "_metadata", None) or {}
    return {name: saved["version"] for name, saved in metadata.items() if "version" in saved}
