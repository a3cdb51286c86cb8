"""Keeping libraries' noise away from the results and from our own messages."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from typing import TextIO

_STDOUT, _STDERR = 1, 2


def _is_descriptor(stream: TextIO, descriptor: int) -> bool:
    try:
        return stream.fileno() == descriptor
    except (OSError, ValueError):
        return False


def streams_are_joined() -> bool:
    """Whether stdout and stderr go to one place, as on a terminal."""
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except (OSError, ValueError):
        return False


@contextmanager
def quiet(verbose: bool) -> Iterator[TextIO]:
    """Send all printing to stderr if `verbose`, and else nowhere. Yields the real stderr.

    Descriptors are redirected too, since C++ libraries such as gloo write to them.
    """
    with ExitStack() as stack:
        sys.stdout.flush()
        sys.stderr.flush()
        messages = sys.stderr
        if _is_descriptor(messages, _STDERR):
            duplicate = open(os.dup(_STDERR), "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
            messages = stack.enter_context(duplicate)
        # A handler that a library makes meanwhile keeps this stream, so it is never closed.
        sink = sys.stderr if verbose else _nowhere()
        for descriptor in (_STDOUT,) if verbose else (_STDOUT, _STDERR):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(_STDERR if verbose else sink.fileno(), descriptor)
        stack.callback(sys.stdout.flush)
        stack.callback(sys.stderr.flush)
        stack.enter_context(redirect_stdout(sink))
        stack.enter_context(redirect_stderr(sink))
        if verbose:
            logging.basicConfig(level=logging.INFO)
        else:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.CRITICAL)
        yield messages


@cache
def _nowhere() -> TextIO:
    return open(os.devnull, "w", errors="replace")
