"""Which line of the model's own code is running."""

import contextlib
import functools
import linecache
import os
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import torch

_NOT_THE_MODEL = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,
    functools.__file__,
)


class SourceLine(NamedTuple):
    """A line of a file. It prints with its code."""

    file: str
    number: int

    @property
    def place(self) -> str:
        """Such as "head.py:12". An installed package is named from its own root."""
        return f"{self.file.rpartition('-packages' + os.sep)[2]}:{self.number}"

    @property
    def code(self) -> str:
        """The line's text, if the file can be read."""
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        return f"{self.place} (`{self.code}`)" if self.code else self.place


_NOWHERE = SourceLine("<unknown>", 0)


def is_the_models(frame: FrameType) -> bool:
    """Whether its code is neither torch's nor ours."""
    return not frame.f_code.co_filename.startswith(_NOT_THE_MODEL)


def model_frames() -> Iterator[FrameType]:
    """The running frames that are neither torch's nor ours, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_the_models(frame):
            yield frame
        frame = frame.f_back


def line_of(frame: FrameType | None) -> SourceLine:
    return SourceLine(frame.f_code.co_filename, frame.f_lineno) if frame else _NOWHERE


def running_line() -> SourceLine:
    return line_of(next(model_frames(), None))


def failing_line(error: BaseException) -> SourceLine:
    """The innermost line of the error's traceback that is neither torch's nor ours."""
    lines = [SourceLine(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)]
    own_lines = [line for line in lines if not line.file.startswith(_NOT_THE_MODEL)]
    return own_lines[-1] if own_lines else _NOWHERE
