"""Counting a table's rows in processes of their own.

A project's code can patch a library, register a rule, or take a name that another project takes
too. Only a process keeps all that from the other rows. Each one builds its models, says that it is
ready, and counts them when it is told to.
"""

import io
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from d2flops.errors import Error, WorkerError
from d2flops.parallel.distributed import World
from d2flops.parallel.garbage import seldom_collected
from d2flops.parallel.processes import end_with_parent
from d2flops.planning.rows import TableRow, naming_row
from d2flops.results.cost_data import ReportData
from d2flops.settings import Model

_SECONDS_TO_TIDY_UP = 2


def code_of(model: Model) -> Hashable:
    """Equal for models that bring the same code, and so can share a process."""
    name = model.name
    library_or_file = name if name.endswith((".py", ".pt")) else name.rpartition(":")[0]
    return library_or_file, tuple(model.setup), tuple(model.stubs), model.mapper, model.loader


class RowProcess:
    """Starts building its rows' models at once, as if it had been run in `folder`."""

    def __init__(self, rows: list[TableRow], folder: Path) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._rows, (self._pipe, far_end) = rows, spawn.Pipe()
        self._process = spawn.Process(target=_serve, args=(rows, folder.absolute(), far_end))
        self._process.start()
        far_end.close()

    def parts_once_built(self) -> set[str]:
        """The names of its models' parts. This raises the error of a row that cannot be built."""
        return self._receive(self._rows[0])

    def count(self, after_each: Callable[[ReportData], None]) -> list[ReportData]:
        """`after_each` gets each report before any latency is added."""
        with suppress(OSError):  # if it has died, receiving says so
            self._pipe.send("count")
        for row in self._rows:
            after_each(self._receive(row))
        return self._receive(self._rows[0])

    def _receive(self, row: TableRow) -> Any:
        try:
            message = self._pipe.recv()
        except (EOFError, OSError) as error:
            raise WorkerError(
                f"{row.place}: Its process has died, perhaps for lack of memory. Count it alone, "
                "and name the saved report as its model."
            ) from error
        if isinstance(message, BaseException):
            raise message
        return message

    def release(self) -> None:
        """It ends by itself if it is waiting."""
        self._pipe.close()

    def end(self) -> None:
        self.release()
        self._process.join(_SECONDS_TO_TIDY_UP)
        self._process.kill()
        self._process.join()


def _serve(rows: list[TableRow], folder: Path, pipe: Any) -> None:
    end_with_parent()
    # A module beside the table goes before one of the same name in the working folder.
    here = os.getcwd()
    sys.path[:] = [*(entry for entry in sys.path if entry not in ("", here)), str(folder), here]
    os.chdir(folder)
    with seldom_collected(), suppress(EOFError, OSError):  # the parent has no more use for us
        try:
            pipe.send(_counted(rows, pipe))
        except (Error, KeyboardInterrupt) as error:
            traceback.print_exception(error)
            pipe.send(error)


def _counted(rows: list[TableRow], pipe: Any) -> list[ReportData]:
    with naming_row(rows[0].place):
        from d2flops.passes.several import count_plans, each_planned_alone

    @contextmanager
    def planned_and_called_for() -> Iterator[Any]:
        with each_planned_alone(rows, World()) as plans:
            pipe.send({part for plan in plans for part in plan.subject.anatomy.parts})
            pipe.recv()
            yield plans

    found = count_plans(planned_and_called_for(), World(), io.StringIO(), pipe.send)
    if found.interrupted:
        raise KeyboardInterrupt
    return found.reports
