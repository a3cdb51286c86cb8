"""Telling a model's state, which one run leaves for the next, from the caches that it fills.

A tracker's last frame, a memory bank and a frame counter are state. Anchors that are kept for an
image size are a cache: they were not computed from the pixels, and they count nothing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from d2flops.guard.reachable import Reachable
from d2flops.guard.snapshot import Change

_NUMBERS = (bool, int, float)


def is_state(change: Change, is_from_pixels: Callable[[torch.Tensor], Any]) -> bool:
    holder, key, old, new = change
    if isinstance(holder, torch.Tensor | np.ndarray):  # it was overwritten
        return not isinstance(holder, nn.Parameter)
    held = Reachable(new, enters_modules=False)
    if held.tensors:
        are_single = all(isinstance(one, torch.Tensor) and not one.ndim for one in (old, new))
        return any(map(is_from_pixels, held.tensors)) or (are_single and old.item() != new.item())
    if type(old) in _NUMBERS and type(new) in _NUMBERS:
        return old != new and "warn" not in str(key)  # a flag for warning only once
    has_grown = isinstance(old, list) and isinstance(new, list) and len(new) > len(old)
    return has_grown or bool(held.arrays)


class AttributeNames:
    """Finds the attribute of a model, such as "tracker.bank", under which something changed."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = dict(model.named_modules())
        # By the id of a module or of its dict of attributes or buffers. The keys are attributes.
        self._prefixes: dict[int, str] = {}
        self._names: dict[int, str] = {}

    def of(self, change: Change) -> str | None:
        """Ask it of the restored model. None for a lazy layer's own setting up."""
        if not self._names:
            self._find_names()
        holder = id(change.holder)
        if holder in self._prefixes:
            return f"{self._prefixes[holder]}{change.key}"
        return self._names.get(holder)

    def _find_names(self) -> None:
        for name, module in self._modules.items():
            if isinstance(module, nn.modules.lazy.LazyModuleMixin):
                continue
            prefix, own = f"{name}." if name else "", vars(module)
            holders = (module, own, own.get("_buffers"))
            self._prefixes |= dict.fromkeys(map(id, holders), prefix)
            for key, value in [*module.named_buffers(recurse=False), *own.items()]:
                if key not in ("forward", "_modules", "_parameters") and "_hooks" not in key:
                    for found in Reachable(value, enters_modules=False).objects:
                        self._names.setdefault(found, prefix + key)
