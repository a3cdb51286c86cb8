"""Calling a detector as mmengine's runner does: its data preprocessor first, then its mode."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from d2flops.families.mmdet.global_state import own_state


class MadeBatch(dict[str, Any]):
    """A batch that we made, at its final size. The preprocessor must not augment it."""


def accept_batches(model: Any, scope: str) -> None:
    """Let `forward` also take what a data loader gives. The end of the model's loan undoes it."""
    forward = model.forward
    for module in model.modules():
        # mmdet 3.3 asks every dense head for its loss as it predicts, and SSD's has none.
        if hasattr(module, "prior_generator") and not hasattr(module, "loss_cls"):
            vars(module)["loss_cls"] = None

    def step(*args: Any, **kwargs: Any) -> Any:
        is_a_batch = len(args) == 1 and isinstance(args[0], Mapping) and "inputs" in args[0]
        if not is_a_batch or kwargs:
            return forward(*args, **kwargs)
        with own_state(scope):
            batch = _ready_for(model.data_preprocessor, args[0])
            if not model.training:
                return model.test_step(batch)
            return _losses(forward(**model.data_preprocessor(batch, True), mode="loss"))

    step.__wrapped__ = forward  # type: ignore[attr-defined]
    vars(model)["forward"] = step


def _ready_for(preprocessor: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    from mmdet.models.utils import samplelist_boxtype2tensor
    from mmengine.model import BaseDataPreprocessor

    if not isinstance(batch, MadeBatch):
        return dict(batch)
    for module in preprocessor.modules():
        if getattr(module, "batch_augments", None):
            vars(module)["batch_augments"] = None
    if type(preprocessor) is BaseDataPreprocessor:  # the model was built without one
        samplelist_boxtype2tensor(batch["data_samples"])
        return {**batch, "inputs": torch.stack(batch["inputs"]).float()}
    return dict(batch)


def _losses(returned: Any) -> Any:
    """The terms that mmengine adds up. To us, one that is named just "loss" would be the sum."""
    if not isinstance(returned, Mapping):
        return returned
    return {"loss_" if key == "loss" else key: v for key, v in returned.items() if "loss" in key}
