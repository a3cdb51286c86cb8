"""Tensors with a shape and no memory of their own."""

import math
import mmap
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Without it Linux refuses a mapping larger than the machine's memory, touched or not.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class Spec(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    numel: int
    nbytes: int


def spec_of(tensor: Tensor) -> Spec:
    shape, stride, numel = tuple(tensor.shape), tensor.stride(), tensor.numel()
    span = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    return Spec(shape, stride, tensor.dtype, numel, span * tensor.element_size() if numel else 0)


def dense_spec(shape: Sequence[int], dtype: torch.dtype) -> Spec:
    stride, step = [], 1
    for size in reversed(shape):
        stride.append(step)
        step *= max(size, 1)
    numel = math.prod(shape)
    return Spec(tuple(shape), tuple(reversed(stride)), dtype, numel, numel * dtype.itemsize)


def _zero_pages(nbytes: int, device: torch.device) -> torch.UntypedStorage:
    """Zeros that take up no memory until they are written."""
    if device.type != "cpu":
        return torch.zeros(nbytes, dtype=torch.uint8, device=device).untyped_storage()
    if sys.platform == "win32":
        pages = mmap.mmap(-1, nbytes)
    else:
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()


def _over(storage: torch.UntypedStorage, spec: Spec, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=spec.dtype, device=device).set_(storage, 0, spec.shape, spec.stride)


def lazy_zeros(spec: Spec, device: torch.device) -> Tensor:
    return _over(_zero_pages(spec.nbytes, device), spec, device)


class Placeholders:
    """Each has its own storage object, to carry a mark, but all lie over the same zeros.

    Code that reads one behind the dispatcher's back therefore finds zeros, never garbage.
    """

    def __init__(self) -> None:
        self._shared: dict[torch.device, tuple[torch.UntypedStorage, int]] = {}

    def new(self, spec: Spec, device: torch.device) -> Tensor:
        shared, size = self._shared.get(device, (None, 0))
        if shared is None or spec.nbytes > size or not spec.nbytes:
            if device.type == "meta" or not spec.nbytes:
                return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=device)
            size = max(spec.nbytes, 2 * size, 1 << 26)
            shared = _zero_pages(size, device)
            self._shared[device] = shared, size
        return _over(shared[: spec.nbytes], spec, device)  # type: ignore[index]

    def renew(self) -> None:
        """Start from fresh zeros, in case an extension wrote to the old ones."""
        self._shared.clear()
