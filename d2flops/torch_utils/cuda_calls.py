"""Running code that was written for a GPU, with its `.cuda()` and `device="cuda"`, on the CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from d2flops.torch_utils.call import first_float_weight
from d2flops.torch_utils.objects import tensors_in

#: The methods that move a tensor. Any other function names a device only by the keyword `device`.
MOVES = frozenset({Tensor.cuda, Tensor.to})
# These raise where there is no GPU, and have no bearing on what is computed.
_WITHOUT_A_GPU = {
    "synchronize": lambda device=None: None,
    "set_device": lambda device: None,
    "current_device": lambda: 0,
}


def _is_a_gpu(value: Any) -> bool:
    """Whether a `device` argument names a GPU, as a bare number does."""
    return type(value) is int or (isinstance(value, str | torch.device) and "cuda" in str(value))


def for_the_cpu(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """The same call, with the CPU in the place of a GPU."""
    if function is Tensor.cuda:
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
def cuda_on_cpu(adds_mode: bool = True) -> Iterator[None]:
    """Send the block's calls for a GPU to the CPU.

    A caller with its own function mode can turn off `adds_mode` and apply `for_the_cpu`, for speed.
    """
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            for name, replacement in _WITHOUT_A_GPU.items():
                stack.callback(setattr, torch.cuda, name, getattr(torch.cuda, name))
                setattr(torch.cuda, name, replacement)
        if adds_mode:
            stack.enter_context(_CpuMode())
        yield
