"""A sweep: one model, counted for each value of a config key or of its input's shape."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from d2flops.errors import InputError, converted
from d2flops.parallel.distributed import World
from d2flops.planning.failures import naming_row
from d2flops.render.method import overrides_text
from d2flops.results.columns import Shown, cost_columns
from d2flops.results.cost_data import ReportData
from d2flops.results.table_data import ComparisonData, TableLayout
from d2flops.setting_types import parse_shape
from d2flops.settings import Model, Settings
from d2flops.tables.comparison import is_report, refuse_changes
from d2flops.tables.rows import MOST_ROWS, TableRow, planned_rows


def parse_sweep(text: str) -> tuple[str, list[str]]:
    """Read "KEY=V1,V2". A comma within brackets or quotes belongs to its value."""
    key, _, listed = text.partition("=")
    values, depth = [""], 0
    for piece in re.findall(r""" "[^"]*" | '[^']*' | . """, listed, re.VERBOSE | re.DOTALL):
        depth += (piece in "([{") - (piece in ")]}")
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    values = [value.strip() for value in values]
    if depth or not key.strip() or not all(values):
        raise InputError(f"{text!r} must be KEY=V1,V2, with its brackets closed")
    return key.strip(), values


def sweep_of(
    model: Model, settings: Settings, key: str, values: Sequence[Any], world: World | None = None
) -> ComparisonData:
    """A table with a row for each value. Ctrl-C raises `Interrupted` with the rows so far."""
    if is_report(model.source):
        refuse_changes(["sweep"])
    if key in model.overrides or (key == "shape" and settings.shape):
        other = "shape" if key == "shape" else "overrides"
        raise InputError(f"`sweep=` and `{other}=` both set {key}. Use one of them.")
    if len(values) > MOST_ROWS:
        raise InputError(f"`sweep=` has {len(values):,} values, and the limit is {MOST_ROWS}.")
    rows = [_row(model, settings, key, value) for value in values]
    columns = [column.key for column in cost_columns(Shown.HEADLINE)]
    columns += ["memory"] if settings.memory else []
    columns += ["latency", "fps"] if settings.latency else []
    columns += ["gpu_time"] if settings.gpu else []
    name = f"{model.name} [{overrides_text(model.overrides)}]" if model.overrides else model.name
    texts = [_text(key, value) for value in values]
    layout = TableLayout(columns, [{} for _ in rows], f"{name} by {key}", key, texts)
    from d2flops.passes.cost_report import cost_reports  # it imports torch

    def table_of(reports: list[ReportData]) -> ComparisonData:
        return ComparisonData(reports, layout.only_rows(range(len(reports))))

    return converted(table_of, cost_reports, planned_rows(rows, world))


def _text(key: str, value: Any) -> str:
    is_a_shape = key == "shape" and isinstance(value, tuple | list)
    return "x".join(map(str, value)) if is_a_shape else str(value)


def _row(model: Model, settings: Settings, key: str, value: Any) -> TableRow:
    text = _text(key, value)
    model, name = replace(model, label=f"{key}={text}"), f"For {key}={text}"
    if key != "shape":
        return TableRow(replace(model, overrides={**model.overrides, key: value}), settings, name)
    with naming_row(name):
        return TableRow(model, replace(settings, shape=parse_shape(text)), name)
