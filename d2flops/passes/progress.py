"""A progress bar on stderr, when that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO


@contextmanager
def progress(
    description: str, total: int | None, terminal: TextIO | None = None
) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the number of samples just finished."""
    terminal = terminal or sys.stderr
    if terminal is None or not terminal.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(file=terminal),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda finished: bar.advance(task, finished)
