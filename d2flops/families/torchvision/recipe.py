"""Building torchvision's detectors as they are trained, without their weights."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import nn

from d2flops.families.recipes import Recipe, within

#: Their published training commands load no backbone, and so freeze nothing.
_FROM_SCRATCH = (
    "fasterrcnn_resnet50_fpn_v2",
    "maskrcnn_resnet50_fpn_v2",
    "ssdlite320_mobilenet_v3_large",
)


def detector_recipe(transform: Any) -> Recipe:
    size = within(max(transform.min_size), transform.max_size)
    if transform.fixed_size is not None:
        size = transform.fixed_size[1], transform.fixed_size[0]
    return Recipe(size, optimizer="sgd")


def as_trained(
    builder: Callable[..., Any], overrides: dict[str, Any]
) -> AbstractContextManager[None]:
    """In this context, the builder freezes what its recipe does, unless the user says otherwise."""
    if "trainable_backbone_layers" not in inspect.signature(builder).parameters:
        return nullcontext()
    if overrides.get("weights_backbone") is not None:
        return nullcontext()
    from_scratch = builder.__name__ in _FROM_SCRATCH or "weights_backbone" in overrides
    if from_scratch and overrides.get("trainable_backbone_layers") is None:
        return nullcontext()
    return _as_if_pretrained(builder)


@contextmanager
def _as_if_pretrained(builder: Callable[..., Any]) -> Iterator[None]:
    """A detector's builder freezes layers and batch norm only if its backbone has weights.

    So in the builder's module, the check of `weights_backbone=None` yields a value that is not
    None, and the backbone is then built without it. That value names no file to download.
    """
    from torchvision import models

    names = vars(sys.modules[builder.__module__])
    stand_ins: dict[str, Any] = {}
    for backbone in names.keys() & models.list_models(models):
        stand_ins[backbone] = partial(_without_weights, names[backbone])
        weights = models.get_model_weights(backbone).__name__
        stand_ins[weights] = SimpleNamespace(verify=lambda _: False)
    originals = {name: names[name] for name in stand_ins.keys() & names}
    names.update({name: stand_ins[name] for name in originals})
    try:
        yield
    finally:
        names.update(originals)


def _without_weights(backbone: Callable[..., nn.Module], **keywords: Any) -> nn.Module:
    if "reduced_tail" in keywords:  # SSDLite would widen its last layers to fit the weights
        keywords["reduced_tail"] = True
    return backbone(**keywords | {"weights": None})


def notes_on_freezing(model: nn.Module, training: bool) -> list[str]:
    from torchvision.ops import FrozenBatchNorm2d

    notes = []
    norms = [module for module in model.modules() if isinstance(module, FrozenBatchNorm2d)]
    if norms:
        added = sum(2 * len(norm.weight) for norm in norms)
        notes.append(
            "Batch norm is frozen, as in the published model. Unfrozen, it adds "
            f"{added:,} parameters."
        )
    frozen = sum(weight.numel() for weight in model.parameters() if not weight.requires_grad)
    if frozen and training:
        notes.append(
            f"{frozen:,} of the backbone's parameters are frozen, as torchvision freezes them "
            "when it trains from a pretrained backbone."
        )
    return notes
