"""Running a borrowed model's forward pass under autocast."""

from functools import wraps
from typing import Any

import torch
from torch import nn

from d2flops.runtime.call import first_float_weight

_HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def autocast_forward(model: nn.Module, precision: str) -> None:
    """The backward pass stays outside, as in training. The end of the model's loan undoes it."""
    if precision not in _HALF_TYPES:
        return
    forward, device = model.forward, first_float_weight(model).device

    @wraps(forward)
    def under_autocast(*args: Any, **kwargs: Any) -> Any:
        try:
            with torch.autocast(device.type, _HALF_TYPES[precision], cache_enabled=True):
                return forward(*args, **kwargs)
        finally:
            torch.clear_autocast_cache()  # within the caller's own autocast, it would be kept

    vars(model)["forward"] = under_autocast
