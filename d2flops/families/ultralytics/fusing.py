"""Copies of a network as Ultralytics deploys it, and as it trains it.

Its predictor fuses a network: batch norm is folded into the convolutions, and branches that only
training needs are dropped. Its published figures are those of the fused network.
"""

import copy
from typing import Any

from d2flops.errors import explained


def _copy_of(network: Any) -> Any:
    """A deep copy, without the CLIP model that YOLO-World may keep. No image reaches that."""
    return copy.deepcopy(network, {id(getattr(network, "clip_model", None)): None})


def as_deployed(network: Any, freeze: int | list[int]) -> Any:
    """A fused copy in eval mode, as Ultralytics' predictor runs it."""
    advice = "Override fuse=False to count it as it is."
    with explained("Ultralytics cannot fuse this model", advice):
        return _unfreeze(_copy_of(network).eval().fuse(verbose=False), freeze)


def is_fused(network: Any) -> bool:
    """Whether batch norm is folded in. Older versions' own test is misled by unfoldable norms."""
    return not any(hasattr(m, "bn") and hasattr(m, "forward_fuse") for m in network.modules())


def as_trained(network: Any, freeze: int | list[int]) -> Any:
    """A copy in training mode, as Ultralytics' trainer runs it."""
    return _unfreeze(_copy_of(network).train(), freeze)


def _unfreeze(network: Any, freeze: int | list[int]) -> Any:
    """Make all layers but `freeze` trainable, as the trainer does. Saving or fusing froze them."""
    layers = range(freeze) if isinstance(freeze, int) else freeze
    frozen = tuple(f"model.{layer}." for layer in layers)
    for name, parameter in network.named_parameters():
        is_fixed = ".dfl" in name or not parameter.is_floating_point()
        parameter.requires_grad_(not (is_fixed or name.startswith(frozen)))
    return network
