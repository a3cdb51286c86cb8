"""Naming the precision that a model runs in, and running it under autocast."""

from contextlib import nullcontext
from functools import wraps
from typing import Any

import torch
from torch import nn

from d2flops.torch_utils import private
from d2flops.torch_utils.call import first_float_weight

_HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def precision_of(model: nn.Module, asked: str = "fp32") -> str:
    """A name such as "fp16": `asked` if it is a half type, else autocast's, else the weights'."""
    if asked in _HALF_TYPES:
        return asked
    weight = first_float_weight(model)
    kind, dtype = weight.device.type, weight.dtype
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
    names = {dtype: name for name, dtype in _HALF_TYPES.items()}
    return names.get(dtype, f"fp{8 * dtype.itemsize}")


def autocast_forward(model: nn.Module, precision: str) -> None:
    """Put a guarded model's forward pass under autocast, but not its backward, as in training."""
    if precision not in _HALF_TYPES:
        return
    forward, device = model.forward, first_float_weight(model).device

    @wraps(forward)
    def under_autocast(*args: Any, **kwargs: Any) -> Any:
        try:
            with (
                torch.autocast(device.type, _HALF_TYPES[precision], cache_enabled=True),
                private.cuda_autocast_on_cpu() if device.type == "cpu" else nullcontext(),
            ):
                return forward(*args, **kwargs)
        finally:
            torch.clear_autocast_cache()  # within the caller's own autocast, it would be kept

    vars(model)["forward"] = under_autocast
