"""Finding which part of a checkpoint belongs to the model, and how its keys must be renamed.

A file may hold several state dicts, with keys under prefixes such as `module.` or `student.`. Each
plausible change of prefix is an `Alignment`, and the one that matches most of the model wins.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import torch

from d2flops.families.checkpoints.reading import StateDict, Tensors

#: A library's own function that renames the keys in its files to those of the model.
Converter = Callable[[Tensors], Tensors]

#: Finds EMA as a word in a name: `ema`, `state_dict_ema`, `modelEMA`, but not `semantic`.
EMA = re.compile(r"(?<![a-z])ema(?![a-z])|(?<![A-Z])E(MA|ma)(?![a-z])")
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_USUAL_PLACES = ("", "model.", "state_dict.", "model_state.", "model_state_dict.")


def bare_key(key: str) -> str:
    """A key without the levels that `torch.compile` and its like add, at any depth."""
    return _WRAPPERS.sub("", key)


def prefix_of(module: str) -> str:
    """What the bare keys of a module with this name start with."""
    return bare_key(f"{module}.") if module else ""


def has_shape_of(tensor: torch.Tensor, own: torch.Tensor) -> bool:
    return torch.nn.parameter.is_lazy(own) or tensor.shape == own.shape


def further_layers(keys: Iterable[str], wanted: Collection[str]) -> list[str]:
    """The keys that the model lacks, but has under other numbers: those of a deeper model."""
    patterns = {re.sub(r"\d+", "0", key) for key in wanted}
    return [key for key in keys if key not in wanted and re.sub(r"\d+", "0", key) in patterns]


@dataclass
class Alignment:
    """One way to rename a state dict's keys to the model's."""

    source: StateDict
    #: The prefix that is taken off the checkpoint's keys, and the one that is put on.
    removed: str
    added: str
    #: The tensors under that prefix, renamed.
    tensors: Tensors
    #: The model's own state dict.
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
        """The format version that the file states for each module, by its prefix in the model."""
        saved = {prefix_of(name): version for name, version in self.source.versions.items()}
        return {
            self.added + name.removeprefix(self.removed): version
            for name, version in saved.items()
            if name.startswith(self.removed)
        }

    def rank(self) -> tuple[int, ...]:
        """A sort key for alignments with equally many matches. The lowest is preferred."""
        return (
            self.added.count("."),
            self.is_ema,
            bool(further_layers(self.tensors, self.wanted)),
            self.removed.count("."),
            not self.is_in_a_usual_place,
        )


def best_alignments(
    state_dicts: list[StateDict], wanted: Tensors, convert: Converter | None = None
) -> list[Alignment]:
    """The alignments that match most of `wanted`, the model's tensors, the preferred one first."""
    model_groups = _by_prefix(wanted)
    found = [one for source in state_dicts for one in _by_changing_prefix(source, model_groups)]
    most = max((one.matches for one in found), default=0)
    if convert is not None and most < len(wanted):
        converted = (one for source in state_dicts for one in _converted(source, wanted, convert))
        found += [one for one in converted if one.matches > most]
        most = max((one.matches for one in found), default=0)
    return sorted((one for one in found if one.matches == most > 0), key=Alignment.rank)


def _by_prefix(tensors: Tensors) -> dict[str, Tensors]:
    """For each prefix, the empty one included, the tensors under it by the rest of their keys."""
    groups: dict[str, Tensors] = defaultdict(dict, {"": {}})
    for key, tensor in tensors.items():
        key = bare_key(key)
        for end in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
            groups[key[:end]][key[end:]] = tensor
    return groups


def _by_changing_prefix(source: StateDict, ours: dict[str, Tensors]) -> Iterator[Alignment]:
    """Each change of prefix that matches most keys on one side. Any two layers share `weight`."""
    theirs = _by_prefix(source.tensors)
    their_count, our_count = len(theirs[""]), len(ours[""])
    their_large = [prefix for prefix in theirs if 2 * len(theirs[prefix]) > their_count]
    our_large = [prefix for prefix in ours if 2 * len(ours[prefix]) > our_count]
    for removed, added in dict.fromkeys([*product(theirs, our_large), *product(their_large, ours)]):
        shared = len(theirs[removed].keys() & ours[added].keys())
        is_whole = len(theirs[removed]) == their_count and not added
        if 2 * shared > min(their_count, our_count) or (shared and is_whole):
            tensors = {added + key: tensor for key, tensor in theirs[removed].items()}
            yield Alignment(source, removed, added, tensors, ours[""])


def _converted(source: StateDict, wanted: Tensors, convert: Converter) -> Iterator[Alignment]:
    """Apply `convert` under each prefix that could hold a whole model, to see which is right.

    The longest that all keys share goes first. Once one matches, none around or inside it is tried.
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
            alignment = Alignment(source, removed, "", convert(dict(tensors)), wanted)
        except Exception:  # these are not the keys that it knows
            continue
        finally:
            logging.disable(level)
        if 2 * alignment.matches > min(len(tensors), len(wanted)):
            done.append(removed)
        yield alignment
