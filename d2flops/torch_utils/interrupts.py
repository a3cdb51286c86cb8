"""Letting Ctrl-C in only where it does no damage, and never losing one.

Python raises KeyboardInterrupt between any two steps. Halfway into or out of a `with` block, that
leaves one of torch's modes on for good. A finalizer swallows it, and C++ may turn it into a
RuntimeError. So a signal that arrives in such a critical step is deferred until the next
`safe_point`. Handlers of SIGTERM and SIGALRM, which often raise too, get the same care.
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
_CRITICAL_FUNCTIONS = frozenset({"__enter__", "__exit__", "enter_context", "__del__"})
_CRITICAL_MODULES = frozenset({"weakref", "_weakrefset", "torch.utils.weak"})
# A second Ctrl-C this much later gets through anyway, in case the critical step hangs.
_PATIENCE_SECONDS = 1.0


def _is_critical(frame: FrameType | None) -> bool:
    """Whether the frame, or one of its callers, must not be left half done."""
    while frame is not None:
        function, module = frame.f_code.co_name, str(frame.f_globals.get("__name__"))
        imports_torch = function == "<module>" and module.startswith("torch.")
        if function in _CRITICAL_FUNCTIONS or module in _CRITICAL_MODULES or imports_torch:
            return True
        frame = frame.f_back
    return False


class _DeferringHandler:
    """Replaces the process's signal handlers, and calls them when it is safe."""

    def __init__(self) -> None:
        handlers = zip(_SIGNALS, map(signal.getsignal, _SIGNALS), strict=True)
        self._handlers = {number: handler for number, handler in handlers if callable(handler)}
        self._process: int | None = os.getpid()
        #: When each signal that is still waiting arrived.
        self.pending: dict[int, float] = {}
        #: How many `Uninterrupted` blocks are running.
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
            self._put_handlers_back()  # a restored handler may have raised, and cut that short
            self._process = None

    def _put_handlers_back(self) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) is self:
                signal.signal(number, handler)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._process != os.getpid():  # in a forked process, or called after `remove`
            self._handlers[number](number, frame)
            return
        waited = time.monotonic() - self.pending.setdefault(number, time.monotonic())
        if waited > _PATIENCE_SECONDS or not _is_critical(frame):
            self.deliver(frame)

    def deliver(self, frame: FrameType | None) -> None:
        while self.pending and not self.locks:
            number, _ = self.pending.popitem()
            try:
                self._handlers[number](number, frame)
            except (KeyboardInterrupt, SystemExit) as stop:
                self.raised = stop
                raise


_installed: _DeferringHandler | None = None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()  # only it handles signals


class SafeInterrupts:
    """In this block Ctrl-C waits for a safe point, and one that got lost is raised at the end."""

    def __enter__(self) -> None:
        global _installed
        self._is_outermost = _installed is None and _is_main_thread()
        if self._is_outermost:
            handler = _DeferringHandler()
            try:
                handler.install()
                _installed = handler
            except BaseException:
                handler.remove()
                raise

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        global _installed
        handler = _installed
        if handler is None or not _is_main_thread():
            return
        try:
            if self._is_outermost:
                _installed = None
                handler.remove()
            handler.deliver(sys._getframe())
            if handler.raised is not None and not isinstance(error, type(handler.raised)):
                raise handler.raised
        finally:
            handler.raised = None


def safe_point() -> None:
    """Raise a Ctrl-C that was deferred, unless the caller is in a critical step too."""
    if _installed is not None and _installed.pending and _is_main_thread():
        if not _is_critical(frame := sys._getframe()):
            _installed.deliver(frame)


class Uninterrupted(SafeInterrupts):
    """Holds Ctrl-C back until the block has ended."""

    def __enter__(self) -> None:
        super().__enter__()
        self._locked = _installed if _is_main_thread() else None
        if self._locked:
            self._locked.locks += 1

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._locked:
            self._locked.locks -= 1
        super().__exit__(kind, error, traceback)
