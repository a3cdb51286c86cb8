"""Choosing a device, asking it about itself, and making code run on it.

Code that was written for a GPU, with its `.cuda()` and `device="cuda"`, is made to run on the CPU.
"""

import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from d2flops.errors import InputError, first_line
from d2flops.torch_utils import private
from d2flops.torch_utils.absent_cuda import cuda_substitutes
from d2flops.torch_utils.call import first_float_weight
from d2flops.torch_utils.objects import tensors_in

#: The methods that may need a GPU. Any other function names one only by the keyword `device`.
MOVES = frozenset({Tensor.cuda, Tensor.to, Tensor.type, Tensor.pin_memory})


@dataclass(frozen=True)
class DeviceChoice:
    """What decides the device that models are put on."""

    #: The device that the user asked for.
    asked: "str | torch.device | None" = None
    #: This process's number among several on a machine, each of which takes a GPU of its own.
    local_rank: int | None = None

    def device(self, is_measured: bool, preferred: str | None = None) -> torch.device:
        """The one asked for, else the CPU in capacity mode, else `preferred`, else a GPU if any."""
        wanted = str(self.asked or preferred or "cuda") if self.asked or is_measured else "cpu"
        has_gpu = wanted.startswith("cuda") and torch.cuda.is_available()  # asking starts CUDA
        if self.asked is None and wanted.startswith("cuda") and not has_gpu:
            wanted = "cpu"
        if wanted == "cuda" and has_gpu and self.local_rank is not None:
            wanted = f"cuda:{self.local_rank % torch.cuda.device_count()}"
        return usable(wanted)


def usable(device: "str | torch.device") -> torch.device:
    """The device with its index. Raises InputError if no tensor can be made on it."""
    try:
        with private.no_function_modes():  # one of them may put the CPU in a GPU's place
            return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f'Cannot use the device {str(device)!r}: {first_line(error)[:120]}. Try `device="cpu"`.'
        ) from error


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    """A context in which `.cuda()`, `device="cuda"` and extensions' kernels go to this device."""
    select = getattr(_backend(device), "device", None)
    return nullcontext() if device.index is None or select is None else select(device.index)


def kept_on(device: torch.device) -> AbstractContextManager[Any]:
    """A context in which a user's constructor or mapper gets this device if it asks for a GPU."""
    return cuda_on_cpu(hides_gpus=False) if device.type == "cpu" else made_current(device)


def _backend(device: torch.device) -> Any:
    """The module for that type of device, such as `torch.cuda`, or None."""
    return getattr(torch, device.type, None)


def synchronize(device: torch.device) -> None:
    """Wait for the work that is queued on the device."""
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu" and hasattr(_backend(device), "synchronize"):
        _backend(device).synchronize(device)


def device_name(device: torch.device) -> str:
    """The product name of the GPU or CPU, where that can be found."""
    if hasattr(_backend(device), "get_device_name"):
        return str(_backend(device).get_device_name(device))
    if device.type != "cpu":
        return str(device)
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return platform.processor() or platform.machine()


def cuda_settings() -> dict[str, bool]:
    """The switches of torch that change a GPU's speed severalfold, as they stand."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn

    def uses_tf32(backend: Any) -> bool:
        # From torch 2.9, the old switch raises once the new one has been set.
        is_new = hasattr(cudnn, "conv")
        return bool(backend.fp32_precision == "tf32" if is_new else backend.allow_tf32)

    return {
        "tf32_matmul": uses_tf32(matmul),
        "tf32_convolution": uses_tf32(getattr(cudnn, "conv", cudnn)),
        "cudnn_benchmark": bool(cudnn.benchmark),
    }


def allocator_of(device: torch.device) -> Any:
    """The module, such as `torch.cuda`, that keeps statistics of the device's memory, or None."""
    backend = _backend(device)
    return backend if hasattr(backend, "reset_peak_memory_stats") else None


def _is_a_gpu(value: Any) -> bool:
    """Whether a `device` argument names a GPU, as a bare number does."""
    return type(value) is int or (isinstance(value, str | torch.device) and "cuda" in str(value))


def for_the_cpu(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """The same call, with the CPU in the place of a GPU."""
    if function is Tensor.type and len(args) > 1:
        if (name := str(getattr(args[1], "__name__", args[1]))).startswith("torch.cuda."):
            args = (args[0], name.replace("torch.cuda.", "torch."), *args[2:])
    if function in (Tensor.cuda, Tensor.pin_memory):
        return Tensor.to, (args[0], "cpu"), {}
    if function is Tensor.to and len(args) > 1 and _is_a_gpu(args[1]):
        args = (args[0], "cpu", *args[2:])
    if kwargs and _is_a_gpu(kwargs.get("device")):
        kwargs = {**kwargs, "device": torch.device("cpu")}
    return function, args, kwargs


class _CpuMode(TorchFunctionMode):
    """Applies `for_the_cpu` to every call."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func, args, kwargs = for_the_cpu(func, args, kwargs)
        return func(*args, **(kwargs or {}))


def needs_no_gpu(model: nn.Module, inputs: Any) -> bool:
    """Whether the model is on the CPU, and neither it nor its inputs have a tensor on a GPU."""
    if not first_float_weight(model).is_cpu:
        return False
    if not torch.cuda.is_initialized():
        return True
    tensors = (*model.parameters(), *model.buffers(), *tensors_in(inputs))
    return not any(tensor.is_cuda for tensor in tensors)


@contextmanager
def cuda_on_cpu(adds_mode: bool = True, hides_gpus: bool = True) -> Iterator[None]:
    """Send the block's calls for a GPU to the CPU, so that a forked worker never starts CUDA.

    A caller with its own function mode can turn off `adds_mode` and apply `for_the_cpu`, for speed.
    Turn off `hides_gpus` around imports, as a library remembers for good whether it found a GPU.
    """
    with ExitStack() as stack:
        stack.enter_context(cuda_substitutes())
        if hides_gpus:
            stack.enter_context(patch.object(torch.cuda, "is_available", lambda: False))
        if adds_mode:
            stack.enter_context(_CpuMode())
        yield
