"""Substitutes for the parts of `torch.cuda` that raise without a GPU, and that change no result.

Where there is a GPU they would start CUDA, which a forked worker cannot use.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch


def _nothing(*_: Any, **__: Any) -> None:
    return None


class _Event:
    """An event on the CPU, where work is finished as soon as it is issued."""

    synchronize = wait = _nothing
    seconds = 0.0

    def record(self, stream: Any = None) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "_Event") -> float:
        return 1000 * (end_event.seconds - self.seconds)


class _Stream(nullcontext[None]):
    """A stream on the CPU, which has nothing to wait for."""

    synchronize = wait_stream = wait_event = _nothing
    device = torch.device("cpu")

    def query(self) -> bool:
        return True

    def record_event(self, event: _Event | None = None) -> _Event:
        (event := event or _Event()).record()
        return event


class _TensorType(type):
    """The class of each substitute for a type such as `torch.cuda.FloatTensor`.

    A library may import one and keep it, so out of place it acts as the real type. `Tensor.type`
    goes by its name.
    """

    real: Any

    def _meant(cls) -> Any:  # noqa: N805
        name = cls.real.__name__
        return getattr(torch, name) if getattr(torch.cuda, name) is cls else cls.real

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._meant()(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls._meant())

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls._meant(), name)


_TENSOR_TYPES: dict[str, Any] = {
    name: _TensorType(f"torch.cuda.{name}", (), {"real": getattr(torch.cuda, name)})
    for name in map(
        "{}Tensor".format, "Float Double Half BFloat16 Long Int Short Char Byte Bool".split()
    )
}
_IDLE = """synchronize set_device set_stream empty_cache reset_peak_memory_stats
    reset_max_memory_allocated""".split()
_ZERO = "current_device memory_allocated max_memory_allocated memory_reserved max_memory_reserved"
_SUBSTITUTES: dict[str, Any] = {
    **dict.fromkeys(_IDLE, _nothing),
    **dict.fromkeys(_ZERO.split(), lambda device=None: 0),
    **dict.fromkeys(("current_stream", "default_stream"), lambda device=None: _Stream()),
    "stream": lambda stream: nullcontext(),
}


def _while_in_place(name: str) -> Callable[..., Any]:
    """A substitute that turns into the real function, should a library import it and keep it."""
    real = getattr(torch.cuda, name)

    def function(*args: Any, **kwargs: Any) -> Any:
        is_in_place = getattr(torch.cuda, name) is function
        return (_SUBSTITUTES[name] if is_in_place else real)(*args, **kwargs)

    return function


@contextmanager
def cuda_substitutes() -> Iterator[None]:
    """Within the block, timers, streams, statistics and `torch.cuda.FloatTensor` use the CPU."""
    with ExitStack() as stack:
        functions: dict[str, Any] = {name: _while_in_place(name) for name in _SUBSTITUTES}
        stack.enter_context(patch.multiple(torch.cuda, **functions, **_TENSOR_TYPES))
        stack.enter_context(patch.object(torch.Tensor, "record_stream", _nothing))
        # The classes themselves stay, as libraries that are imported meanwhile derive from them.
        for cls, substitute in ((torch.cuda.Event, _Event), (torch.cuda.Stream, _Stream)):
            make = staticmethod(lambda *_, kind=substitute, **__: kind())
            stack.enter_context(patch.object(cls, "__new__", make))
        yield
