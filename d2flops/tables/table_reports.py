"""Getting the reports of a table's rows. Every mistake is found before any is counted."""

import os
import sys
import warnings
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from d2flops.anatomy import OTHER
from d2flops.errors import InputError, Interrupted, UnknownNameError, suggestion
from d2flops.planning.failures import naming_row
from d2flops.progress import progress
from d2flops.render.words import joined
from d2flops.results.columns import columns_by_table_name
from d2flops.results.cost_data import ReportData
from d2flops.results.table_data import ComparisonData
from d2flops.tables.comparison import is_report, read_saved, require_reports
from d2flops.tables.row_processes import OwnProcess, RowProcess, code_of
from d2flops.tables.rows import TableRow
from d2flops.tables.table_file import TableFile

_MOST_PROCESSES = 24
_MOST_STARTING = 4

#: The reports by the position of their row. A saved comparison gives one row several.
Found = dict[int, list[ReportData]]


def files_read(table: TableFile) -> list[Path]:
    """The files that the rows name, which the output must not replace."""
    names = [(row.model.name, row.model.weights, row.settings.data) for row in table.rows]
    return [_beside(table, name) for own in names for name in own if name]


def _beside(table: TableFile, name: str | os.PathLike[str]) -> Path:
    return table.folder / Path(name).expanduser()


def table_reports(table: TableFile) -> ComparisonData:
    """Read or count each row. Ctrl-C raises `Interrupted` with the rows that were finished."""
    found = _saved(table)
    saved_rows = len(found)
    try:
        _count_the_rest(table, found)
    except KeyboardInterrupt:
        has_news = len(found) > saved_rows
        raise Interrupted(_table_of(table, found)) if has_news else KeyboardInterrupt() from None
    return _table_of(table, found)


def _table_of(table: TableFile, found: Found) -> ComparisonData:
    layout = table.layout.only_rows([index for index in sorted(found) for _ in found[index]])
    return ComparisonData([data for index in sorted(found) for data in found[index]], layout)


def _saved(table: TableFile) -> Found:
    found = {}
    for index, row in enumerate(table.rows):
        if is_report((model := row.model).source):
            with naming_row(row.name):
                if isinstance(model.source, str):
                    model = replace(model, source=_beside(table, model.name))
                found[index] = require_reports(read_saved(model), model.name)
                if len(found[index]) > 1 and (model.label or table.layout.values[index]):
                    raise InputError(
                        f"{row.model.name} holds {len(found[index])} reports, which cannot share a "
                        "`label` or `values`. Leave those out, or save each model by itself."
                    )
    return found


def _groups(table: TableFile, done: Found) -> dict[Hashable, dict[int, TableRow]]:
    """The rows that are still to be counted, by their position, grouped by their code."""
    groups: dict[Hashable, dict[int, TableRow]] = {}
    for index, row in enumerate(table.rows):
        if index not in done:
            groups.setdefault(code_of(row.model), {})[index] = row
    if len(groups) > _MOST_PROCESSES:
        raise InputError(
            f"{table.name} needs a process for each of {len(groups)} projects or Python configs, "
            f"and the limit is {_MOST_PROCESSES}. Save some rows' reports, and name those."
        )
    return groups


def _count_the_rest(table: TableFile, found: Found) -> None:
    groups = _groups(table, found)
    parts = {part for reports in found.values() for data in reports for part in data.parts}
    to_count = len(table.rows) - len(found)
    if any(groups):
        _warn_of_rules()
    with ExitStack() as stack:
        processes: list[RowProcess | OwnProcess] = []
        stack.callback(_end_all, processes)
        with progress("Building", to_count) as advance:
            ahead = min(os.cpu_count() or 1, _MOST_STARTING)
            for turn, group in enumerate(groups.values()):
                for code, later in list(groups.items())[len(processes) : turn + ahead]:
                    processes.append((RowProcess if code else OwnProcess)(later, table.folder))
                parts |= processes[turn].parts_once_built()
                advance(len(group))
        _check_columns(table, parts)
        with progress("Counting rows", to_count) as advance:

            def keep(index: int, data: ReportData) -> None:
                advance(0 if index in found else 1)
                found[index] = [data]

            for process in processes:
                process.count(keep)
                process.end()  # so that nothing runs beside the next one's timing


def _warn_of_rules() -> None:
    rules = sys.modules.get("d2flops.torch_utils.rules")  # importing it would import torch
    if rules and rules.REGISTERED:
        warnings.warn(
            "A row that names its model is counted in a new process, without this program's rules "
            f"for {joined(rules.REGISTERED)}. Register them in a file that `setup` names, or give "
            "the row the module itself.",
            stacklevel=6,  # the caller of `d2flops.table`
        )


def _end_all(processes: list[RowProcess | OwnProcess]) -> None:
    for process in processes:
        process.release()
    for process in processes:
        process.end()


def _check_columns(table: TableFile, parts: set[str]) -> None:
    """Refuse a column that names none of the `parts` that the models turned out to have."""
    for name, column in table.layout.counted_columns().items():
        is_quoted = any(row.typed_for(name) is not None for row in table.layout.quoted)
        if (
            column.part
            and not is_quoted
            and column.part not in parts | ({OTHER} if parts else set())
        ):
            figures = list(columns_by_table_name())
            given = [key for values in table.layout.values for key in values]
            given += [key for row in table.layout.quoted for key in row.values]
            known = [*figures, *sorted(parts), *given]
            hint = suggestion(name, known) or suggestion(name.lower(), known)
            hint = hint or f" The figures are: {', '.join(figures)}."
            raise UnknownNameError(
                f"{table.name}: The column {name!r} is no figure, no part of any model, and in no "
                f"row's `values`.{hint}"
            )
