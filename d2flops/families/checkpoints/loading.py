"""Loading a checkpoint into a model, and recording how many of its keys matched.

A file may hold several state dicts, with keys under prefixes such as `module.` or `student.`. Each
plausible change of prefix is an `Alignment`, and the one that matches most of the model wins.
"""

import logging
import re
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import torch
from torch import nn

from d2flops.errors import InputError
from d2flops.families.checkpoints.reading import Checkpoint, StateDict, Tensors
from d2flops.results.method import LoadedKeys, Weights
from d2flops.results.notes import AmbiguousCheckpoint, Note, UnexpectedKeys

#: A library's own function that renames the keys in its files to those of the model.
Converter = Callable[[Tensors], Tensors]

#: Finds EMA as a word in a name: `ema`, `state_dict_ema`, `modelEMA`, but not `semantic`.
_EMA = re.compile(r"(?<![a-z])ema(?![a-z])|(?<![A-Z])E(MA|ma)(?![a-z])")
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_USUAL_PLACES = ("", "model.", "state_dict.", "model_state.", "model_state_dict.")
#: Keys that a config sets or a tool counts in. The model or the checkpoint may lack them.
_NOT_LEARNED = re.compile(
    r"(^|\.)(num_batches_tracked|n_averaged|steps|total_ops|total_params|(pixel_|image_)?(mean|std)"
    r"|cell_anchors\.\d+|anchors|attn_mask|relative_position_index|position_ids|empty_weight)$"
)


def _bare_key(key: str) -> str:
    """A key without the levels that `torch.compile` and its like add, at any depth."""
    return _WRAPPERS.sub("", key)


def _prefix_of(module: str) -> str:
    """What the bare keys of a module with this name start with."""
    return _bare_key(f"{module}.") if module else ""


def _has_shape_of(tensor: torch.Tensor, own: torch.Tensor) -> bool:
    return torch.nn.parameter.is_lazy(own) or tensor.shape == own.shape


def _further_layers(keys: Iterable[str], wanted: Collection[str]) -> list[str]:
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
        return sum(_has_shape_of(self.tensors[key], self.wanted[key]) for key in shared)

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
        return _EMA.search(self.place) is not None

    @property
    def versions(self) -> dict[str, int]:
        """The format version that the file states for each module, by its prefix in the model."""
        saved = {_prefix_of(name): version for name, version in self.source.versions.items()}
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
            bool(_further_layers(self.tensors, self.wanted)),
            self.removed.count("."),
            not self.is_in_a_usual_place,
        )


def load_checkpoint(
    model: nn.Module, checkpoint: Checkpoint, convert: Converter | None = None
) -> Weights:
    """Load the part of a file that matches best. `convert` is tried if some keys do not match."""
    own = _tensors_of(model)
    wanted = {_bare_key(key): tensor for key, tensor in own.items()}
    best = _best_alignments(checkpoint.state_dicts, wanted, convert)
    if not best:
        theirs = max((found.tensors for found in checkpoint.state_dicts), key=len)
        raise InputError(
            f"The checkpoint {checkpoint.path} matches no key of the model: it has "
            f"{next(iter(theirs))!r}, the model has {next(iter(own), None)!r}. Use the "
            "checkpoint of this model."
        )
    chosen = best[0]
    try:
        missing, unexpected = _load(model, chosen)
    except Exception as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(
            f"The checkpoint {checkpoint.path} does not fit: {cause}. Use the checkpoint of this "
            "model."
        ) from error
    weights = weights_after_loading(
        model, f"{checkpoint.path}{_origin(chosen)}", missing, unexpected
    )
    return replace(weights, notes=(*_choice_notes(best), *weights.notes))


def weights_after_loading(
    model: nn.Module, source: str, missing: Collection[str], unexpected: Iterable[str]
) -> Weights:
    """The `Weights` after loading `source`, given the load's missing and unexpected keys."""
    own = _tensors_of(model)
    loaded = {key: tensor for key, tensor in own.items() if key not in missing}
    filled = set(map(id, loaded.values()))  # tied weights need only one of their names
    empty = {key: tensor for key, tensor in own.items() if id(tensor) not in filled}
    parameters = [key for key, tensor in empty.items() if isinstance(tensor, nn.Parameter)]
    buffers = [
        key
        for key, tensor in empty.items()
        if key not in parameters and tensor.is_floating_point() and not _NOT_LEARNED.search(key)
    ]
    extra = _worth_a_warning(model, unexpected)
    deeper = _further_layers(map(_bare_key, extra), set(map(_bare_key, own)))

    notes = (UnexpectedKeys(len(extra), (deeper or extra)[0], bool(deeper)),) if extra else ()
    keys = LoadedKeys(len(loaded), len(own), parameters, buffers)
    return Weights(source, not (parameters or buffers or deeper), notes=notes, keys=keys)


def _best_alignments(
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
        key = _bare_key(key)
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


def _tensors_of(model: nn.Module) -> Tensors:
    state = model.state_dict(keep_vars=True)
    return {key: tensor for key, tensor in state.items() if isinstance(tensor, torch.Tensor)}


def _load(model: nn.Module, chosen: Alignment) -> tuple[set[str], list[str]]:
    """Load it. Returns the missing and the unexpected keys, once modules have renamed old ones."""
    names = {_bare_key(key): key for key in _tensors_of(model)}
    state = OrderedDict(
        (names.get(key, key), tensor)
        for key, tensor in chosen.tensors.items()
        if key not in names or _has_shape_of(tensor, chosen.wanted[key])
    )
    vars(state)["_metadata"] = _metadata(model, chosen)
    result = model.load_state_dict(state, strict=False)
    if not result:  # an override of the method returned nothing, so go by the names
        return set(names.values()) - state.keys(), [k for k in chosen.tensors if k not in names]
    missing, unexpected = result
    return set(missing), unexpected


def _metadata(model: nn.Module, chosen: Alignment) -> dict[str, dict[str, int]]:
    """The version of each module's format, which decides whether the module converts its keys.

    Where the file does not say, a module is taken to be old only if some of its keys are missing
    and others unknown. Else it might convert what is up to date, or make up what is missing.
    """
    missing = [key for key in chosen.wanted if key not in chosen.tensors]
    unknown = [k for k in chosen.tensors if k not in chosen.wanted and not _NOT_LEARNED.search(k)]
    metadata, saved = dict(getattr(model.state_dict(), "_metadata", {})), chosen.versions
    for name in metadata:
        prefix = _prefix_of(name)
        if prefix in saved:
            metadata[name] = {"version": saved[prefix]}
        elif all(any(key.startswith(prefix) for key in keys) for keys in (unknown, missing)):
            metadata[name] = {}
    return metadata


def _worth_a_warning(model: nn.Module, unexpected: Iterable[str]) -> list[str]:
    """The unexpected keys, but for buffers that the model computes and EMA copies of its keys."""
    computed = {_bare_key(name) for name, _ in model.named_buffers(remove_duplicate=False)}
    # Some EMA classes drop the dots from the names that they copy.
    copied = tuple(re.sub("[._]", "", _bare_key(key)) for key in _tensors_of(model))

    def is_average(key: str) -> bool:
        word = _EMA.search(key)
        return word is not None and re.sub("[._]", "", key[word.end() :]).endswith(copied)

    return [k for k in unexpected if not (k in computed or _NOT_LEARNED.search(k) or is_average(k))]


def _origin(chosen: Alignment) -> str:
    """Where in the file the weights were, and where in the model they went, if that is unusual."""
    parts = []
    if chosen.is_ema or chosen.removed or not chosen.is_in_a_usual_place:
        parts.append(f"{'EMA weights under' if chosen.is_ema else 'under'} {chosen.place[:-1]}")
    if chosen.added:
        parts.append(f"into {chosen.added[:-1]}")
    return f" ({', '.join(parts)})" if parts else ""


def _choice_notes(best: list[Alignment]) -> list[Note]:
    """A note if another part of the file matched as well. An EMA copy is usual, and gets none."""
    taken, *others = best
    rivals = [one for one in others if (one.added, one.is_ema) == (taken.added, taken.is_ema)]
    return [AmbiguousCheckpoint(taken.place[:-1], rival.place[:-1]) for rival in rivals[:1]]
