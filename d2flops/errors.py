"""The exceptions that d2flops raises itself. A model's own exceptions pass through unchanged."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """Base class of every d2flops error."""


class InputError(Error, ValueError):
    """An argument, file or setting cannot be used. The message names the cause and the fix."""


class UnknownNameError(InputError, KeyError):
    """A module, metric or key does not exist."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would print it in quotes


class MissingDependencyError(Error, ImportError):
    """A feature needs a package that is not installed."""


class TraceError(Error, RuntimeError):
    """`torch.jit` cannot trace the model."""


class CapacityError(Error, RuntimeError):
    """Capacity mode cannot go on without real values."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to a mistyped one, or nothing."""
    near = difflib.get_close_matches(name, list(known), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def first_line(error: BaseException) -> str:
    """Another library's exception, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
