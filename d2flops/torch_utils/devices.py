"""Choosing a device, making it the current one, and asking it about itself."""

import platform
import re
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from d2flops.errors import InputError, first_line
from d2flops.torch_utils import private
from d2flops.torch_utils.cuda_calls import cuda_on_cpu


@dataclass(frozen=True)
class DeviceChoice:
    """Where the models of one run go."""

    #: By the user.
    asked: "str | torch.device | None" = None
    #: Among several processes on a machine, each of which takes a GPU of its own.
    local_rank: int | None = None

    def device(self, is_measured: bool, preferred: str | None = None) -> torch.device:
        """Unless one was asked for: the CPU at capacity, else `preferred`, else a GPU if any."""
        wanted, has_gpu = str(self.asked or preferred or "cuda"), torch.cuda.is_available()
        if self.asked is None and (not is_measured or (wanted.startswith("cuda") and not has_gpu)):
            wanted = "cpu"
        if wanted == "cuda" and has_gpu and self.local_rank is not None:
            wanted = f"cuda:{self.local_rank % torch.cuda.device_count()}"
        return usable(wanted)


def usable(device: "str | torch.device") -> torch.device:
    """The device with its number, once a tensor has been made on it."""
    try:
        with private.no_function_modes():  # one of them may put the CPU in a GPU's place
            return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f'Cannot use the device {str(device)!r}: {first_line(error)[:120]}. Try `device="cpu"`.'
        ) from error


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    """`.cuda()`, `device="cuda"` and extensions' kernels go to the current device."""
    select = getattr(_backend(device), "device", None)
    return nullcontext() if device.index is None or select is None else select(device.index)


def kept_on(device: torch.device) -> AbstractContextManager[Any]:
    """For a project's constructor or mapper, which may ask for a GPU whatever it is told."""
    return cuda_on_cpu() if device.type == "cpu" else made_current(device)


def _backend(device: torch.device) -> Any:
    """Such as `torch.cuda`."""
    return getattr(torch, device.type, None)


def synchronize(device: torch.device) -> None:
    """Wait for the work that is queued on it."""
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu" and hasattr(_backend(device), "synchronize"):
        _backend(device).synchronize(device)


def device_name(device: torch.device) -> str:
    """The product's name, where that can be found."""
    if hasattr(_backend(device), "get_device_name"):
        return str(_backend(device).get_device_name(device))
    if device.type != "cpu":
        return str(device)
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return platform.processor() or platform.machine()


def allocator_of(device: torch.device) -> Any:
    """The backend, if it keeps statistics of its memory. Otherwise None."""
    backend = _backend(device)
    return backend if hasattr(backend, "reset_peak_memory_stats") else None
