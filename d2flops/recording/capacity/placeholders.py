"""Makes placeholders: tensors that have a shape and take up no memory of their own."""

import math
import mmap
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Without it Linux refuses a mapping larger than the machine's memory, touched or not.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_LEAST_BYTES = 1 << 26
_CPU = torch.device("cpu")


class Spec(NamedTuple):
    """All that an operator needs to know of a dense tensor, apart from its values."""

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


def _zero_pages(nbytes: int) -> mmap.mmap:
    """Zeros that take up no memory until they are written."""
    if sys.platform == "win32":
        return mmap.mmap(-1, nbytes)
    return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)


def _over(pages: mmap.mmap, spec: Spec) -> Tensor:
    flat = torch.frombuffer(pages, dtype=spec.dtype, count=spec.nbytes // spec.dtype.itemsize)
    return flat.as_strided_(spec.shape, spec.stride)


def lazy_zeros(spec: Spec) -> Tensor:
    """A real tensor of zeros, which takes up memory only where it is written."""
    return _over(_zero_pages(spec.nbytes), spec)


class Placeholders:
    """Each placeholder has its own storage, to carry a taint, but all lie over the same zeros.

    Code that reads one behind the dispatcher's back therefore finds zeros, never garbage.
    """

    def __init__(self) -> None:
        self._pages = _zero_pages(_LEAST_BYTES)
        self._on_devices: dict[torch.device, Any] = {}

    def new(self, spec: Spec, device: torch.device) -> Tensor:
        if device == _CPU and spec.nbytes:
            if spec.nbytes > len(self._pages):
                self._pages = _zero_pages(2 * spec.nbytes)
            return _over(self._pages, spec)
        if device.type == "meta" or not spec.nbytes:
            return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=device)
        # An accelerator has no lazy pages, so it holds as much as the largest tensor.
        if len(self._on_devices.get(device, ())) < spec.nbytes:
            zeros = torch.zeros(spec.nbytes, dtype=torch.uint8, device=device)
            self._on_devices[device] = zeros.untyped_storage()
        storage = self._on_devices[device][: spec.nbytes]
        tensor = torch.empty(0, dtype=spec.dtype, device=device)
        return tensor.set_(storage, 0, spec.shape, spec.stride)
