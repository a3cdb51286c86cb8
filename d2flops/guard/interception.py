"""Routing the calls of modules and of autograd functions through callbacks that watch them."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from d2flops.torch_utils.interrupts import safe_point

#: Called as `around(name, module, forward, args, kwargs)`, in place of `forward`.
AroundModule = Callable[[str, nn.Module, Callable[..., Any], Any, Any], Any]
#: Called as `around(cls, method, args)`, in place of `method`.
AroundFunction = Callable[[type, Callable[..., Any], Any], Any]


class _InterceptedForward:
    """Replaces a module's `forward`: it calls `around`, and has the original's attributes."""

    __slots__ = ("__wrapped__", "_around", "_module", "_name")

    def __init__(self, name: str, module: nn.Module, method: Any, around: AroundModule) -> None:
        self._name, self._module, self._around = name, module, around
        self.__wrapped__ = method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        safe_point()
        return self._around(self._name, self._module, self.__wrapped__, args, kwargs)

    def __reduce__(self) -> Any:
        """A module that copies itself gets the plain method."""
        return functools.partial, (self.__wrapped__,)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


def intercept_modules(model: nn.Module, around: AroundModule) -> None:
    """Route every module's `forward` through `around`, until the model's guard restores it.

    Unlike hooks, this also sees direct `.forward()` calls and scripted modules.
    """
    for name, module in model.named_modules():
        if hasattr(module, "forward"):
            vars(module)["forward"] = _InterceptedForward(name, module, module.forward, around)


def _subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def autograd_functions() -> set[Any]:
    """The classes of all autograd functions but torch's own."""
    every = _subclasses(torch.autograd.Function)
    return {cls for cls in every if not cls.__module__.startswith("torch.")}


def takes_context(cls: Any) -> bool:
    """Whether an autograd function's `forward` gets `ctx` ahead of its inputs."""
    return cls.setup_context is torch.autograd.Function.setup_context


@contextmanager
def intercept_functions(forward: AroundFunction, backward: AroundFunction) -> Iterator[None]:
    """Route this thread's calls of autograd functions, other than torch's own, through callbacks.

    No torch mode sees these calls, and `apply` is often bound at import, so we wrap the methods.
    """
    thread = threading.get_ident()

    def wrap(cls: type, method: Callable[..., Any], around: AroundFunction) -> Any:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            call = functools.partial(method, **kwargs) if kwargs else method
            return around(cls, call, args) if threading.get_ident() == thread else call(*args)

        return staticmethod(wrapper)

    wrappers = [
        (cls, name, wrap(cls, getattr(cls, name), around))
        for cls in autograd_functions()
        for name, around in (("forward", forward), ("backward", backward))
        if getattr(cls, name) is not getattr(torch.autograd.Function, name)
    ]
    with ExitStack() as stack:
        for cls, name, wrapper in wrappers:
            stack.enter_context(patch.object(cls, name, wrapper))
        yield
