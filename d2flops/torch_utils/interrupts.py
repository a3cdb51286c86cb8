"""Letting Ctrl-C in only where it does no damage, and never losing one.

Python raises KeyboardInterrupt between any two steps. Halfway into or out of a `with` block, that
leaves one of torch's modes on for good. A finalizer swallows it, and C++ may turn it into a
RuntimeError. Handlers of SIGTERM and SIGALRM, which often raise too, get the same care.
"""

import os
import signal
import sys
import threading
import time
from types import FrameType
from typing import Any

_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)
]
_DELICATE_FUNCTIONS = frozenset({"__enter__", "__exit__", "enter_context", "__del__"})
_DELICATE_MODULES = frozenset({"weakref", "_weakrefset", "torch.utils.weak"})
# A second Ctrl-C this much later gets through anyway, in case the delicate step hangs.
_PATIENCE_SECONDS = 1.0


def _is_delicate(frame: FrameType | None) -> bool:
    """Whether the frame, or one of its callers, must not be left half done."""
    while frame is not None:
        function, module = frame.f_code.co_name, str(frame.f_globals.get("__name__"))
        imports_torch = function == "<module>" and module.startswith("torch.")
        if function in _DELICATE_FUNCTIONS or module in _DELICATE_MODULES or imports_torch:
            return True
        frame = frame.f_back
    return False


class _Gate:
    """Stands in for the process's signal handlers, and calls them when it is safe."""

    def __init__(self) -> None:
        handlers = zip(_SIGNALS, map(signal.getsignal, _SIGNALS), strict=True)
        self._handlers = {number: handler for number, handler in handlers if callable(handler)}
        self._process: int | None = os.getpid()
        #: When each signal that is still waiting arrived.
        self.held: dict[int, float] = {}
        #: How many `uninterrupted` blocks are running.
        self.locks = 0
        #: The KeyboardInterrupt or SystemExit that a handler raised, until it is seen to arrive.
        self.raised: BaseException | None = None

    def install(self) -> None:
        for number in self._handlers:
            signal.signal(number, self)

    def remove(self) -> None:
        try:
            self._put_handlers_back()
        finally:
            self._put_handlers_back()  # one that was back already may have cut that short
            self._process = None

    def _put_handlers_back(self) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) is self:
                signal.signal(number, handler)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._process != os.getpid():  # in a forked process, or someone has kept us
            self._handlers[number](number, frame)
            return
        waited = time.monotonic() - self.held.setdefault(number, time.monotonic())
        if waited > _PATIENCE_SECONDS or not _is_delicate(frame):
            self.let_in(frame)

    def let_in(self, frame: FrameType | None) -> None:
        while self.held and not self.locks:
            number, _ = self.held.popitem()
            try:
                self._handlers[number](number, frame)
            except (KeyboardInterrupt, SystemExit) as stop:
                self.raised = stop
                raise


_gate: _Gate | None = None


def _is_main_thread() -> bool:
    """Only that one handles signals."""
    return threading.current_thread() is threading.main_thread()


class SafeInterrupts:
    """In this block Ctrl-C waits for a safe point, and one that got lost is raised at the end."""

    def __enter__(self) -> None:
        global _gate
        self._is_outermost = _gate is None and _is_main_thread()
        if self._is_outermost:
            gate = _Gate()
            try:
                gate.install()
                _gate = gate
            except BaseException:
                gate.remove()
                raise

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        global _gate
        gate = _gate
        if gate is None or not _is_main_thread():
            return
        try:
            if self._is_outermost:
                _gate = None
                gate.remove()
            gate.let_in(sys._getframe())
            if gate.raised is not None and not isinstance(error, type(gate.raised)):
                raise gate.raised
        finally:
            gate.raised = None


def safe_point() -> None:
    """Raise a Ctrl-C that has had to wait."""
    if _gate is not None and _gate.held and _is_main_thread():
        if not _is_delicate(frame := sys._getframe()):
            _gate.let_in(frame)


class Uninterrupted(SafeInterrupts):
    """Holds Ctrl-C back until the block has ended."""

    def __enter__(self) -> None:
        super().__enter__()
        self._locked = _gate if _is_main_thread() else None
        if self._locked:
            self._locked.locks += 1

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._locked:
            self._locked.locks -= 1
        super().__exit__(kind, error, traceback)
