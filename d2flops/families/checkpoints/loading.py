"""Loading a checkpoint into a model, and saying how well it fitted."""

import re
from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import replace

import torch
from torch import nn

from d2flops.errors import InputError
from d2flops.families.checkpoints.keys import (
    EMA,
    Converter,
    Fit,
    best_fits,
    further_layers,
    has_shape_of,
    plain,
)
from d2flops.families.checkpoints.reading import Checkpoint, Tensors
from d2flops.results.method import LoadedKeys, Weights
from d2flops.results.notes import AmbiguousCheckpoint, Note, UnexpectedKeys

#: What a config sets or a tool keeps count in. Either side may lack these.
_NOT_LEARNED = re.compile(
    r"(^|\.)(num_batches_tracked|n_averaged|steps|total_ops|total_params|(pixel_|image_)?(mean|std)"
    r"|cell_anchors\.\d+|anchors|attn_mask|relative_position_index|position_ids|empty_weight)$"
)


def load_checkpoint(
    model: nn.Module, checkpoint: Checkpoint, convert: Converter | None = None
) -> Weights:
    """Load the part of it that fits best. `convert` is tried if the keys do not all match."""
    slots = _slots(model)
    fits = best_fits(checkpoint.state_dicts, {plain(k): v for k, v in slots.items()}, convert)
    if not fits:
        theirs = max((found.tensors for found in checkpoint.state_dicts), key=len)
        raise InputError(
            f"The checkpoint {checkpoint.path} matches no key of the model: it has "
            f"{next(iter(theirs))!r}, the model has {next(iter(slots), None)!r}. Use the "
            "checkpoint of this model."
        )
    fit = fits[0]
    try:
        missing, left_over = _load(model, fit)
    except Exception as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(
            f"The checkpoint {checkpoint.path} does not fit: {cause}. Use the checkpoint of this "
            "model."
        ) from error
    weights = judge(model, f"{checkpoint.path}{_origin(fit)}", missing, left_over)
    return replace(weights, notes=(*_choice_notes(fits), *weights.notes))


def judge(
    model: nn.Module, source: str, missing: Collection[str], left_over: Iterable[str]
) -> Weights:
    """What a load came to, from the model's keys that it missed and its own that had no place."""
    slots = _slots(model)
    loaded = {key: slot for key, slot in slots.items() if key not in missing}
    filled = set(map(id, loaded.values()))  # tied weights need only one of their names
    empty = {key: slot for key, slot in slots.items() if id(slot) not in filled}
    parameters = [key for key, slot in empty.items() if isinstance(slot, nn.Parameter)]
    buffers = [
        key
        for key, slot in empty.items()
        if key not in parameters and slot.is_floating_point() and not _NOT_LEARNED.search(key)
    ]
    extra = _worth_a_warning(model, left_over)
    deeper = further_layers(map(plain, extra), set(map(plain, slots)))

    notes = (UnexpectedKeys(len(extra), (deeper or extra)[0], bool(deeper)),) if extra else ()
    keys = LoadedKeys(len(loaded), len(slots), parameters, buffers)
    return Weights(source, not (parameters or buffers or deeper), notes=notes, keys=keys)


def _slots(model: nn.Module) -> Tensors:
    state = model.state_dict(keep_vars=True)
    return {key: slot for key, slot in state.items() if isinstance(slot, torch.Tensor)}


def _load(model: nn.Module, fit: Fit) -> tuple[set[str], list[str]]:
    """Returns the keys that are missing and left over, once the modules have renamed old ones."""
    names = {plain(key): key for key in _slots(model)}
    state = OrderedDict(
        (names.get(key, key), tensor)
        for key, tensor in fit.tensors.items()
        if key not in names or has_shape_of(tensor, fit.wanted[key])
    )
    vars(state)["_metadata"] = _metadata(model, fit)
    by_name = set(names.values()) - state.keys(), [key for key in fit.tensors if key not in names]
    missing, left_over = model.load_state_dict(state, strict=False) or by_name  # if overridden
    return set(missing), left_over


def _metadata(model: nn.Module, fit: Fit) -> dict[str, dict[str, int]]:
    """The version of each module's format, which decides whether the module converts its keys.

    Where the file does not say, a module is taken to be old only if some of its keys are missing
    and others unknown. Else it might convert what is up to date, or make up what is missing.
    """
    missing = [key for key in fit.wanted if key not in fit.tensors]
    unknown = [key for key in fit.tensors if key not in fit.wanted and not _NOT_LEARNED.search(key)]
    metadata, saved = dict(getattr(model.state_dict(), "_metadata", {})), fit.versions
    for name in metadata:
        prefix = plain(f"{name}." if name else "")
        if prefix in saved:
            metadata[name] = {"version": saved[prefix]}
        elif all(any(key.startswith(prefix) for key in keys) for keys in (unknown, missing)):
            metadata[name] = {}
    return metadata


def _worth_a_warning(model: nn.Module, left_over: Iterable[str]) -> list[str]:
    """Not buffers that the model computes for itself, nor a moving average of its own keys."""
    computed = {plain(name) for name, _ in model.named_buffers(remove_duplicate=False)}
    copied = tuple(re.sub("[._]", "", plain(key)) for key in _slots(model))  # some drop the dots

    def is_average(key: str) -> bool:
        word = EMA.search(key)
        return word is not None and re.sub("[._]", "", key[word.end() :]).endswith(copied)

    return [k for k in left_over if not (k in computed or _NOT_LEARNED.search(k) or is_average(k))]


def _origin(fit: Fit) -> str:
    """Where in the file the weights were, and where in the model they went, if that is news."""
    parts = []
    if fit.is_ema or fit.removed or not fit.is_in_a_usual_place:
        parts.append(f"{'EMA weights ' * fit.is_ema}under {fit.place[:-1]}")
    if fit.added:
        parts.append(f"into {fit.added[:-1]}")
    return f" ({', '.join(parts)})" if parts else ""


def _choice_notes(fits: list[Fit]) -> list[Note]:
    """A moving average beside the weights is usual, and no cause for a note."""
    taken, *others = fits
    rivals = [f for f in others if (f.added, f.is_ema) == (taken.added, taken.is_ema)]
    return [AmbiguousCheckpoint(taken.place[:-1], rival.place[:-1]) for rival in rivals[:1]]
