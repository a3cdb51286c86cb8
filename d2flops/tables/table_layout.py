"""Making a table's layout from its keys: which columns it has, and which rows are quoted."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from d2flops.errors import InputError, UnknownNameError, suggestion
from d2flops.results.columns import columns_by_table_name
from d2flops.results.table_data import (
    FIRST_COLUMN,
    QuotedRow,
    TableLayout,
    Value,
    column_named,
    is_a_figure,
)
from d2flops.tables.table_keys import SETTINGS

#: A row, or the table's top, as `read_keys` returns it.
Entry = Mapping[str, Any]
#: What papers call a cost, in the headings that their figures are copied from.
_PAPERS_NAME = re.compile(r"#? ?(params?|[kmgbt]?(flops?|macs?|madds))\b.*", re.IGNORECASE)


def is_quoted(entry: Entry, top: Entry) -> bool:
    """Whether a row has published figures alone.

    Under a `model` at the top, only a row that gives a cost does, since the others inherit it.
    """
    values = entry.get("values") or {}
    if entry.get("model") is not None:
        return False
    return bool(values if top.get("model") is None else values.keys() & columns_by_table_name())


def layout_of(top: Entry, entries: Sequence[Entry]) -> TableLayout:
    """The rows' values are not checked yet. `check_row` does that."""
    counted: list[Entry] = []
    quoted = []
    for entry in entries:
        if is_quoted(entry, top):
            label, series, cite = (entry.get(key) or "" for key in ("label", "series", "cite"))
            quoted.append(QuotedRow(len(counted), label, entry["values"], series, cite))
        else:
            counted.append(entry)
    given = dict.fromkeys(name for entry in entries for name in entry.get("values") or {})
    keys = "caption", "latex_label", "accuracy", "cost"
    texts: dict[str, Any] = {key: top.get(key) or "" for key in keys}
    layout = TableLayout(
        top.get("columns") or list(given),
        [entry.get("values") or {} for entry in counted],
        headings=top.get("headings") or {},
        series=[entry.get("series") or "" for entry in counted],
        cite=[entry.get("cite") or "" for entry in counted],
        unchanged_rows=[
            entry["label"]
            for entry in counted
            if entry.get("label") and not entry.keys() & {"model", *SETTINGS}
        ],
        quoted=quoted,
        **texts,
    )
    columns = top.get("columns") or _default_columns(layout)
    asks = {**top, "gpu_time": any(entry.get("gpu") for entry in [top, *counted])}
    shown = {column.needs for column, _ in layout.counted_columns().values()}
    passes = [
        name for name in ("memory", "latency", "gpu_time") if asks.get(name) and name not in shown
    ]
    layout = replace(layout, columns=columns + passes)
    _check_names(layout)
    return layout


def _default_columns(given: TableLayout) -> list[str]:
    """The user's own columns, then the parameters and MACs, then any other cost that is quoted."""
    costs = given.counted_columns()
    distinct: dict[object, str] = {}
    for name in ("parameters", "macs", *costs):
        distinct.setdefault(column_named(name), name)
    return [*(name for name in given.columns if name not in costs), *distinct.values()]


def _check_names(layout: TableLayout) -> None:
    """Refuse a heading, or an axis of the figure, that names no column."""
    own = [name for name in layout.columns if name not in layout.counted_columns()]
    named = [("headings", name, [FIRST_COLUMN, *layout.columns]) for name in layout.headings]
    named += [("cost", layout.cost, layout.columns), ("accuracy", layout.accuracy, own)]
    for key, name, known in named:
        if name and name not in known:
            fix = suggestion(name, known) or (known and f" Use one of: {', '.join(known)}.")
            which = "column of the rows' `values`" if key == "accuracy" else "column of the table"
            raise UnknownNameError(
                f"`{key}` names {name!r}, which is no {which}."
                f"{fix or ' Give the rows that value, and list it in `columns`.'}"
            )


def check_row(entry: Entry, top: Entry, layout: TableLayout) -> None:
    """Refuse a row's values that would be lost or misread."""
    values: dict[str, Value] = entry.get("values") or {}
    quotes = is_quoted(entry, top)
    # A quoted row's misspelt name would also make a default column of its own.
    listed = (top.get("columns") or []) if quotes else layout.columns
    for name in values.keys() - set(listed):
        for column in (column for column in layout.columns if column != name):
            # A quoted cost may have any of its column's names, such as MACs for macs.
            is_a_cost = column in columns_by_table_name() or (quotes and is_a_figure(column))
            if column.casefold() == name.casefold() and not is_a_cost:
                raise InputError(f"It has the value {name!r}, but the column is {column!r}.")
    if quotes:
        _check_quoted(entry, listed, layout)
    elif costs := sorted(values.keys() & columns_by_table_name()):
        raise InputError(
            f"d2flops fills the column {costs[0]!r}. Give your value another name, or quote a "
            "published figure in a row with no `model`."
        )


def _check_quoted(entry: Entry, listed: list[str], layout: TableLayout) -> None:
    if settings := [SETTINGS[name].key or name for name in entry if name in SETTINGS]:
        raise InputError(
            f"It has `{settings[0]}` but no `model` of its own. Name the model to count, or keep "
            "only `label`, `values`, `series` and `cite` to quote published figures."
        )
    if not entry.get("label"):
        raise InputError("It has no `model`, so its values are quoted. Give it a `label`.")
    row = QuotedRow(0, entry["label"], entry["values"])
    known = {*listed, *(name for values in layout.values for name in values)}
    others = [name for name in row.values if name not in known and not is_a_figure(name)]
    lacking = [name for name in layout.counted_columns() if not layout.quoted_figure(row, name)]
    spellings = {text.lower(): n for n in lacking for text in (n, layout.headings.get(n, n))}
    for other in others:
        near = difflib.get_close_matches(other.lower(), spellings, n=1, cutoff=0.7)
        if near or (lacking and _PAPERS_NAME.fullmatch(other)):
            columns = " or ".join(map(repr, [spellings[near[0]]] if near else lacking))
            raise InputError(
                f"It has the value {other!r}, but the column is {columns}. Rename the value, or "
                "list it in `columns` as a column of its own."
            )
