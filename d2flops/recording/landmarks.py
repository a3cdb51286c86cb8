"""The facts that a report gives beside the cost: the input's size, and each head's boxes."""

from collections.abc import Collection, Sized
from typing import Any

import torch

from d2flops.recording.entries import BoxCount, InputSize
from d2flops.recording.ledger import Ledger
from d2flops.recording.scopes import Scope, Scopes
from d2flops.runtime.operators import flat_tensors


class Landmarks:
    """Looks at the arguments of the modules in a forward pass."""

    def __init__(self, ledger: Ledger, scopes: Scopes, box_heads: Collection[str]) -> None:
        self._ledger, self._scopes, self._box_heads = ledger, scopes, box_heads
        self._has_input_size = False

    def before_entering(self, scope: Scope) -> None:
        self.before_leaving()
        if scope.name in self._box_heads:
            self._ledger.add(BoxCount(scope.name, _boxes_in([*scope.args, *scope.kwargs.values()])))

    def before_leaving(self) -> None:
        if self._ledger.macs and not self._has_input_size:
            self._has_input_size = True
            given = (tensor for s in self._scopes.outwards() for tensor in flat_tensors(s.args))
            image = next((tensor for tensor in given if tensor.ndim == 4), None)
            if image is not None and not image.is_nested:
                self._ledger.add(InputSize(*image.shape[2:]))


def _boxes_in(arguments: list[Any]) -> int:
    """A head takes pooled features, or else whole feature maps and each image's instances."""
    if arguments and isinstance(arguments[0], torch.Tensor):
        return len(arguments[0])
    per_image = arguments[-1] if arguments and isinstance(arguments[-1], list) else []
    return sum(len(instances) for instances in per_image if isinstance(instances, Sized))
