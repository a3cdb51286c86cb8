"""A progress bar, which shows only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TextIO

_stream: ContextVar[TextIO | None] = ContextVar("progress stream")


@contextmanager
def progress_on(stream: TextIO | None) -> Iterator[None]:
    """Send the bars within the block to `stream` in the place of stderr, or nowhere for None."""
    token = _stream.set(stream)
    try:
        yield
    finally:
        _stream.reset(token)


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Show a bar for the block. Yields a function that takes the number of samples just done."""
    stream = _stream.get(sys.stderr)
    if stream is None or not stream.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(file=stream),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda finished: bar.advance(task, finished)
