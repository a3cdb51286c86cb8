"""Loading a checkpoint into a model, and recording how many of its keys matched."""

import re
from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import replace

import torch
from torch import nn

from d2flops.errors import InputError
from d2flops.families.checkpoints.keys import (
    EMA,
    Alignment,
    Converter,
    bare_key,
    best_alignments,
    further_layers,
    has_shape_of,
    prefix_of,
)
from d2flops.families.checkpoints.reading import Checkpoint, Tensors
from d2flops.results.method import LoadedKeys, Weights
from d2flops.results.notes import AmbiguousCheckpoint, Note, UnexpectedKeys

#: Keys that a config sets or a tool counts in. The model or the checkpoint may lack them.
_NOT_LEARNED = re.compile(
    r"(^|\.)(num_batches_tracked|n_averaged|steps|total_ops|total_params|(pixel_|image_)?(mean|std)"
    r"|cell_anchors\.\d+|anchors|attn_mask|relative_position_index|position_ids|empty_weight)$"
)


def load_checkpoint(
    model: nn.Module, checkpoint: Checkpoint, convert: Converter | None = None
) -> Weights:
    """Load the part of a file that matches best. `convert` is tried if some keys do not match."""
    own = _tensors_of(model)
    wanted = {bare_key(key): tensor for key, tensor in own.items()}
    best = best_alignments(checkpoint.state_dicts, wanted, convert)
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
    deeper = further_layers(map(bare_key, extra), set(map(bare_key, own)))

    notes = (UnexpectedKeys(len(extra), (deeper or extra)[0], bool(deeper)),) if extra else ()
    keys = LoadedKeys(len(loaded), len(own), parameters, buffers)
    return Weights(source, not (parameters or buffers or deeper), notes=notes, keys=keys)


def _tensors_of(model: nn.Module) -> Tensors:
    state = model.state_dict(keep_vars=True)
    return {key: tensor for key, tensor in state.items() if isinstance(tensor, torch.Tensor)}


def _load(model: nn.Module, chosen: Alignment) -> tuple[set[str], list[str]]:
    """Load it. Returns the missing and the unexpected keys, once modules have renamed old ones."""
    names = {bare_key(key): key for key in _tensors_of(model)}
    state = OrderedDict(
        (names.get(key, key), tensor)
        for key, tensor in chosen.tensors.items()
        if key not in names or has_shape_of(tensor, chosen.wanted[key])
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
        prefix = prefix_of(name)
        if prefix in saved:
            metadata[name] = {"version": saved[prefix]}
        elif all(any(key.startswith(prefix) for key in keys) for keys in (unknown, missing)):
            metadata[name] = {}
    return metadata


def _worth_a_warning(model: nn.Module, unexpected: Iterable[str]) -> list[str]:
    """The unexpected keys, but for buffers that the model computes and EMA copies of its keys."""
    computed = {bare_key(name) for name, _ in model.named_buffers(remove_duplicate=False)}
    # Some EMA classes drop the dots from the names that they copy.
    copied = tuple(re.sub("[._]", "", bare_key(key)) for key in _tensors_of(model))

    def is_average(key: str) -> bool:
        word = EMA.search(key)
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
