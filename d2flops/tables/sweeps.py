"""One model, counted for each value of a config key or of its input's shape."""

from dataclasses import replace
from typing import TextIO

from d2flops.errors import InputError
from d2flops.parallel.distributed import World
from d2flops.planning.rows import MOST_ROWS, TableRow, naming_row
from d2flops.planning.saved import Reports, is_saved_report, refuse_changes
from d2flops.render.method import overrides_text
from d2flops.results.columns import Shown, cost_columns
from d2flops.results.table_data import TableLayout
from d2flops.settings import Model, Settings, shape_from_text


def sweep_reports(
    model: Model, settings: Settings, key: str, values: list[str], world: World, terminal: TextIO
) -> Reports:
    if is_saved_report(model.source):
        refuse_changes(["sweep"])
    if key in model.overrides or (key == "shape" and settings.shape):
        fixing = "shape" if key == "shape" else "overrides"
        raise InputError(f"`sweep=` and `{fixing}=` both set {key}. Use one of them.")
    if len(values) > MOST_ROWS:
        raise InputError(f"`sweep=` has {len(values):,} values, and the limit is {MOST_ROWS}.")
    rows = [_row(model, settings, key, value) for value in values]
    columns = [column.key for column in cost_columns(Shown.HEADLINE)]
    columns += ["memory"] * settings.memory + ["latency", "fps"] * settings.latency
    layout = TableLayout(columns, [{} for _ in rows], _title(model, key), key, values)

    from d2flops.passes.several import count_plans, each_planned_alone  # it imports torch

    reports, interrupted, _ = count_plans(each_planned_alone(rows, world), world, terminal)
    return Reports(reports, interrupted, layout.only_rows(range(len(reports))))


def _title(model: Model, key: str) -> str:
    fixed = overrides_text(model.overrides)
    return f"{model.name}{f' [{fixed}]' * bool(fixed)} by {key}"


def _row(model: Model, settings: Settings, key: str, value: str) -> TableRow:
    model, place = replace(model, label=f"{key}={value}"), f"For {key}={value}"
    if key != "shape":
        return TableRow(replace(model, overrides={**model.overrides, key: value}), settings, place)
    with naming_row(place):
        return TableRow(model, replace(settings, shape=shape_from_text(value)), place)
