"""Helpers for a family's `build`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from d2flops.errors import InputError
from d2flops.families.family import BuildOptions


def no_published_weights(name: str) -> InputError:
    return InputError(f"{name} has no published weights for `pretrained=True`. Use `weights=`.")


class _SkipRandomInit(TorchFunctionMode):
    """Fills weight matrices with a constant where they would get random numbers."""

    _DRAWS = frozenset({"normal_", "uniform_", "kaiming_normal_", "kaiming_uniform_"})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in self._DRAWS:
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, nn.Parameter) and tensor.ndim > 1:
                tensor.detach().fill_(1 / max(tensor.numel(), 1))
                return tensor
        return func(*args, **(kwargs or {}))


def building(options: BuildOptions, loads_weights: bool = False) -> AbstractContextManager[Any]:
    """A context to build in. If no real values are needed, it skips the slow random init."""
    return nullcontext() if options.expects_to_be_measured(loads_weights) else _SkipRandomInit()
