"""Counting a table's rows in processes of their own.

A project's code can patch a library, register a rule, or take a name that another project takes
too. Only a process keeps all that from the other rows. Each one builds its models, says that it is
ready, and counts them when it is told to. Python objects cannot be sent there, so the rows that
hold some are counted in the caller's process.
"""

import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from d2flops.errors import Error, WorkerError
from d2flops.parallel.processes import end_with_parent, seldom_collected
from d2flops.planning.failures import naming_row
from d2flops.progress import progress_on
from d2flops.results.cost_data import ReportData
from d2flops.settings import Model
from d2flops.tables.rows import TableRow, planned_rows

_SECONDS_TO_TIDY_UP = 2

#: It is given a row's position and report. A row may come again at the end, with its latency.
Keep = Callable[[int, ReportData], None]


def code_of(model: Model) -> Hashable:
    """A key that is equal for models that bring the same code, and so can share a process.

    It is None for a model that holds a module or a function of the caller's.
    """
    has_functions = any(map(callable, (*model.setup, model.mapper, model.loader)))
    if has_functions or not isinstance(model.source, str):
        return None
    name = model.name
    library_or_file = name if name.endswith((".py", ".pt")) else name.rpartition(":")[0]
    return library_or_file, tuple(model.setup), tuple(model.stubs), model.mapper, model.loader


class _Failure(NamedTuple):
    """A row process's exception, which loses its traceback when it is sent."""

    error: BaseException
    traceback: str


class RowProcess:
    """A process that starts building its rows' models at once, in `folder`.

    `rows` has them by their position in the table.
    """

    def __init__(self, rows: dict[int, TableRow], folder: Path) -> None:
        spawn, listed = multiprocessing.get_context("spawn"), list(rows.values())
        self._rows, self._first = rows, listed[0]
        self._pipe, far_end = spawn.Pipe()
        self._process = spawn.Process(target=_serve, args=(listed, folder.absolute(), far_end))
        # A spawned process would run the caller's script again, and it needs nothing from that.
        script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            self._process.start()
        finally:
            sys.modules["__main__"] = script
        far_end.close()

    def parts_once_built(self) -> set[str]:
        """Wait for the models, and return their parts' names. Raises if one cannot be built."""
        return self._receive(self._first)

    def count(self, keep: Keep) -> None:
        with suppress(OSError):  # if it has died, receiving says so
            self._pipe.send("count")
        for position, row in self._rows.items():
            keep(position, self._receive(row))
        for position, data in zip(self._rows, self._receive(self._first), strict=True):
            keep(position, data)

    def _receive(self, row: TableRow) -> Any:
        try:
            message = self._pipe.recv()
        except (EOFError, OSError) as error:
            raise WorkerError(
                f"{row.name}: Its process has died, perhaps for lack of memory. Count it alone, "
                "and name the saved report as its model."
            ) from error
        if isinstance(message, _Failure):
            raise message.error from WorkerError(message.traceback)
        return message

    def release(self) -> None:
        """Close the pipe, at which a process that is waiting ends by itself."""
        self._pipe.close()

    def end(self) -> None:
        self.release()
        self._process.join(_SECONDS_TO_TIDY_UP)
        self._process.kill()
        self._process.join()


class OwnProcess:
    """Does what a `RowProcess` does, in the caller's process."""

    def __init__(self, rows: dict[int, TableRow], folder: Path) -> None:
        self._rows, self._folder, self._stack = rows, folder.absolute(), ExitStack()

    def parts_once_built(self) -> set[str]:
        from d2flops.guard.randomness import same_randomness_after

        self._stack.enter_context(same_randomness_after())
        with _working_in(self._folder):
            self._plans = self._stack.enter_context(planned_rows(list(self._rows.values())))
        return _parts_of(self._plans)

    def count(self, keep: Keep) -> None:
        from d2flops.passes.cost_report import cost_reports

        positions = iter(self._rows)
        with _working_in(self._folder), progress_on(None):
            cost_reports(nullcontext(self._plans), lambda data: keep(next(positions), data))

    def release(self) -> None:
        self._stack.close()

    end = release


@contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    here = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(here)


def _parts_of(plans: list[Any]) -> set[str]:
    return {part for plan in plans for part in plan.subject.anatomy.parts}


def _serve(rows: list[TableRow], folder: Path, pipe: Any) -> None:
    """The whole life of a row process."""
    end_with_parent()
    # A module beside the table goes before one of the same name in the working folder.
    here = os.getcwd()
    sys.path[:] = [*(entry for entry in sys.path if entry not in ("", here)), str(folder), here]
    os.chdir(folder)
    with seldom_collected(), suppress(EOFError, OSError):  # the parent has no more use for us
        try:
            pipe.send(_counted(rows, pipe))
        except (Error, KeyboardInterrupt) as error:
            sent = error if isinstance(error, Error) else KeyboardInterrupt()
            pipe.send(_Failure(sent, traceback.format_exc()))


def _counted(rows: list[TableRow], pipe: Any) -> list[ReportData]:
    with naming_row(rows[0].name):
        from d2flops.passes.cost_report import cost_reports

    @contextmanager
    def planned_once_asked() -> Iterator[Any]:
        with planned_rows(rows) as plans:
            pipe.send(_parts_of(plans))
            pipe.recv()
            yield plans

    with progress_on(None):
        return cost_reports(planned_once_asked(), after_each=pipe.send)
