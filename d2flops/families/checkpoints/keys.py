"""Which part of a checkpoint is the model's, and under which prefix."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import torch

from d2flops.families.checkpoints.reading import StateDict, Tensors

#: A library's own way from the names in its files to those of the model.
Converter = Callable[[Tensors], Tensors]

#: As a word of a name: `ema`, `state_dict_ema`, `modelEMA`, but not `semantic`.
EMA = re.compile(r"(?<![a-z])ema(?![a-z])|(?<![A-Z])E(MA|ma)(?![a-z])")
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_USUAL_PLACES = ("", "model.", "state_dict.", "model_state.", "model_state_dict.")


def plain(key: str) -> str:
    """Without the levels that `torch.compile` and its like add, at any depth."""
    return _WRAPPERS.sub("", key)


def has_shape_of(tensor: torch.Tensor, slot: torch.Tensor) -> bool:
    return torch.nn.parameter.is_lazy(slot) or tensor.shape == slot.shape


def further_layers(keys: Iterable[str], wanted: Collection[str]) -> list[str]:
    """The keys that the model lacks, but has under other numbers: those of a deeper model."""
    patterns = {re.sub(r"\d+", "0", key) for key in wanted}
    return [key for key in keys if key not in wanted and re.sub(r"\d+", "0", key) in patterns]


@dataclass
class Fit:
    """One way to lay a state dict over the model."""

    source: StateDict
    #: The prefix that is taken off the checkpoint's keys, and the one that is put on.
    removed: str
    added: str
    #: The tensors under that prefix, renamed.
    tensors: Tensors
    #: The model's own.
    wanted: Tensors

    @cached_property
    def matches(self) -> int:
        """How many of the model's keys it has, in the right shape."""
        shared = self.tensors.keys() & self.wanted.keys()
        return sum(has_shape_of(self.tensors[key], self.wanted[key]) for key in shared)

    @property
    def place(self) -> str:
        """Where in the file its tensors are."""
        return self.source.place + self.removed

    @property
    def is_in_a_usual_place(self) -> bool:
        """Its state dict is the whole file, or is where trainers put the model's."""
        return self.source.place in _USUAL_PLACES

    @property
    def is_ema(self) -> bool:
        """Its name says that it is a moving average of the weights."""
        return EMA.search(self.place) is not None

    @property
    def versions(self) -> dict[str, int]:
        """The file's, by the model's prefix for each module."""
        saved = {plain(f"{name}." if name else ""): v for name, v in self.source.versions.items()}
        return {
            self.added + name.removeprefix(self.removed): version
            for name, version in saved.items()
            if name.startswith(self.removed)
        }

    def rank(self) -> tuple[int, ...]:
        """Among fits with as many matches, the lowest is taken."""
        return (
            self.added.count("."),
            self.is_ema,
            bool(further_layers(self.tensors, self.wanted)),
            self.removed.count("."),
            not self.is_in_a_usual_place,
        )


def best_fits(
    state_dicts: list[StateDict], wanted: Tensors, convert: Converter | None = None
) -> list[Fit]:
    """Those with the most matches, the preferred one first. `wanted` has plain keys."""
    slots = _by_prefix(wanted)
    fits = [fit for source in state_dicts for fit in _fits_by_prefix(source, slots)]
    most = max((fit.matches for fit in fits), default=0)
    if convert is not None and most < len(wanted):
        converted = (f for source in state_dicts for f in _converted(source, wanted, convert))
        fits += [fit for fit in converted if fit.matches > most]
        most = max((fit.matches for fit in fits), default=0)
    return sorted((fit for fit in fits if fit.matches == most > 0), key=Fit.rank)


def _by_prefix(tensors: Tensors) -> dict[str, Tensors]:
    """For each prefix, the empty one included, the tensors under it by the rest of their keys."""
    groups: dict[str, Tensors] = defaultdict(dict, {"": {}})
    for key, tensor in tensors.items():
        key = plain(key)
        for end in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
            groups[key[:end]][key[end:]] = tensor
    return groups


def _fits_by_prefix(source: StateDict, slots: dict[str, Tensors]) -> Iterator[Fit]:
    """A change of prefix must explain most keys on one side, as any two layers share `weight`."""
    groups = _by_prefix(source.tensors)
    theirs, ours = len(groups[""]), len(slots[""])
    large_groups = [prefix for prefix in groups if 2 * len(groups[prefix]) > theirs]
    large_slots = [prefix for prefix in slots if 2 * len(slots[prefix]) > ours]
    for removed, added in dict.fromkeys(
        [*product(groups, large_slots), *product(large_groups, slots)]
    ):
        shared = len(groups[removed].keys() & slots[added].keys())
        is_whole = len(groups[removed]) == theirs and not added
        if 2 * shared > min(theirs, ours) or (shared and is_whole):
            tensors = {added + key: tensor for key, tensor in groups[removed].items()}
            yield Fit(source, removed, added, tensors, slots[""])


def _converted(source: StateDict, wanted: Tensors, convert: Converter) -> Iterator[Fit]:
    """Only converting shows which prefix is right, so try those that could hold a whole model.

    The longest that all keys share goes first. After one fits, none around or inside it is tried.
    """
    groups = _by_prefix(source.tensors)
    large = [prefix for prefix in groups if 3 * len(groups[prefix]) >= len(groups[""])]
    done: list[str] = []
    for removed in sorted(large, key=lambda prefix: (-len(groups[prefix]), -prefix.count("."))):
        if any(removed.startswith(other) or other.startswith(removed) for other in done):
            continue
        tensors = groups[removed]
        level = logging.root.manager.disable
        logging.disable(logging.ERROR)  # converters log each key that they cannot place
        try:
            fit = Fit(source, removed, "", convert(dict(tensors)), wanted)
        except Exception:  # these are not the keys that it knows
            continue
        finally:
            logging.disable(level)
        if 2 * fit.matches > min(len(tensors), len(wanted)):
            done.append(removed)
        yield fit
