"""Housekeeping for the processes that d2flops starts or owns."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def seldom_collected() -> Iterator[None]:
    """Keep Python's garbage collector from slowing all that a process does, up to its exit.

    Importing torch makes a million objects that never become garbage. Collecting while they are
    made, and again at exit, would take a third of a short count.
    """
    gc.set_threshold(100_000, 50, 100)
    yield
    gc.freeze()


def end_with_parent() -> None:
    """Have this child process end with its parent, which cannot tell it to if it is killed."""
    threading.Thread(target=_wait_and_end, daemon=True).start()


def _wait_and_end() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))  # Windows has no SIGKILL
