"""The columns that a paper's table can have, by the names that users give them."""

from collections.abc import Callable
from typing import NamedTuple

from d2flops.render.tables.bounds import lacks_work
from d2flops.render.tables.resources import FIGURES
from d2flops.results.cost_data import ReportData, Row
from d2flops.results.metrics import BYTES, METRICS, PARAMETERS, Column, Unit

_TRAINABLE = Column("trainable_parameters", "Trainable parameters")
_MILLISECONDS: Unit = (("ms", 1),)
_PEAK = "Peak memory is that of live tensors, for the sample that needs the most."
_MEDIAN = "Latency is the median."


class TableColumn(NamedTuple):
    """A figure that d2flops finds."""

    heading: str
    unit: Unit
    #: None where a report lacks it.
    of: Callable[[ReportData], float | None]
    is_a_bound: Callable[[ReportData], bool] = lambda _: False
    #: For the caption.
    meaning: str = ""
    #: The setting that has it measured, if it takes one.
    needs: str = ""
    #: Empty for the whole model.
    part: str = ""


def _of_costs(column: Column, part: str = "") -> TableColumn:
    def of(data: ReportData) -> float | None:
        row: Row | None = data.parts.get(part) if part else data.total
        if row is None:
            return None
        return row.trainable_parameters if column is _TRAINABLE else row.mean(column)

    heading = column.heading.partition(" (")[0]  # the caption has room for what is in brackets
    if part:
        is_an_acronym = heading[:2].isupper()
        heading = f"{part[0].upper()}{part[1:]} {heading if is_an_acronym else heading.lower()}"
    return TableColumn(
        heading,
        column.unit,
        of,
        lambda data: column.key in METRICS and lacks_work(data, part),
        column.meaning,
        part=part,
    )


def _of_resources(key: str, heading: str, unit: Unit, meaning: str) -> TableColumn:
    figure = next(figure for figure in FIGURES if figure.key == key)
    return TableColumn(heading, unit, figure.of, meaning=meaning, needs=figure.section)


def _costs() -> dict[str, Column]:
    return {column.key: column for column in (*METRICS.values(), PARAMETERS, _TRAINABLE)}


def whole_model_columns() -> dict[str, TableColumn]:
    return {key: _of_costs(column) for key, column in _costs().items()} | {
        "memory": _of_resources("memory_peak", "Peak memory", BYTES, _PEAK),
        "latency": _of_resources("latency_median_ms", "Latency", _MILLISECONDS, _MEDIAN),
        "latency_p90": _of_resources("latency_p90_ms", "90th percentile", _MILLISECONDS, ""),
        "fps": _of_resources("latency_fps", "FPS", (), "FPS is at the median latency."),
    }


def column_named(name: str) -> TableColumn:
    """Any name but a figure's is a part's: `neck` for its MACs, or `neck.parameters`."""
    if found := whole_model_columns().get(name.lower()):
        return found
    part, _, figure = name.rpartition(".")
    if part and figure.lower() in _costs():
        return _of_costs(_costs()[figure.lower()], part)
    return _of_costs(METRICS["macs"], name)
