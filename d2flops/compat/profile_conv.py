"""`ProfileConv`, the snippet that EfficientFormer and its successors report their MACs with."""

from typing import Any

import torch
from torch import nn

from d2flops.compat._layers import Layer, walk, window
from d2flops.torch_utils.call import Call

__all__ = ["ProfileConv"]


def _macs(layer: Layer) -> int | None:
    if isinstance(layer.module, nn.Conv2d | nn.Linear):
        return layer.macs
    if isinstance(layer.module, nn.GELU):
        return layer.output.numel()
    if isinstance(layer.module, nn.LayerNorm):
        return 2 * layer.output.numel()
    if isinstance(layer.module, nn.AvgPool2d):
        return layer.output.numel() * window(layer.module.kernel_size, 2)
    return None


class ProfileConv(nn.Module):
    """`ProfileConv(model)(x)` gives two lists, in call order.

    They hold the per-sample MACs of each Conv2d, Linear, GELU, LayerNorm and AvgPool2d, and the
    parameters of those that have any.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> tuple[list[Any], list[int]]:
        macs: list[Any] = []
        parameters: list[int] = []
        counted: set[int] = set()
        batch = max(len(x), 1)

        def visit(layer: Layer) -> None:
            if (count := _macs(layer)) is None:
                return
            macs.append(count / batch if count % batch else count // batch)
            # Users sum the list, so a layer that runs twice adds its weights once.
            weights = [w for w in layer.module.parameters(recurse=False) if id(w) not in counted]
            counted.update(map(id, weights))
            if weights:
                parameters.append(sum(weight.numel() for weight in weights))

        device = next(self.model.parameters(), x).device
        walk(self.model, Call(x.to(device)), visit)
        return macs, parameters
