"""Keeping Python's garbage collector from slowing a process of ours."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def seldom_collected() -> Iterator[None]:
    """For all that a process does, up to its exit.

    Importing torch makes a million objects that never become garbage. Collecting while they are
    made, and again at exit, would take a third of a short run.
    """
    gc.set_threshold(100_000, 50, 100)
    yield
    gc.freeze()
