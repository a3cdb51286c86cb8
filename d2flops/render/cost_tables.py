"""The tables of one cost report."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from d2flops.anatomy import OWN_WORK, children_of
from d2flops.render import resource_tables
from d2flops.render.document import Cell, Document, Table, number
from d2flops.render.remarks import bound, conditions, facts, model_name, warnings
from d2flops.results.cost_data import ReportData, Row
from d2flops.results.metrics import METRICS, PARAMETERS, Column, Shown, metrics_shown
from d2flops.results.summary import Summary


def document(data: ReportData, depth: int) -> Document:
    tables = [_totals(data), *resource_tables.tables(data)]
    if data.parts:
        rows = [_cells(Cell(name), row, data) for name, row in data.parts.items()]
        tables.append(Table("Parts", ["Part", *_headings(data)], rows))
    tables += filter(None, (module_table(data, depth), resource_tables.module_table(data, depth)))
    records = [record(data, "total", "", data.total)]
    records += [record(data, "part", name, row) for name, row in data.parts.items()]
    records += [record(data, "module", name, row) for name, _, row in _tree(data, "", depth)]
    return Document(
        model_name(data), conditions(data), tables, warnings(data), facts(data), records
    )


def _totals(data: ReportData) -> Table:
    metrics = metrics_shown(Shown.HEADLINE)
    rows = []
    for statistic in ["mean", "std", "min", "max"] if data.num_samples > 1 else ["mean"]:
        cells = [Cell(statistic if data.num_samples > 1 else "total")]
        prefix = "" if statistic == "std" else bound(data)
        for metric in metrics:
            figure = data.total[metric.key]
            cells.append(number(metric, getattr(figure, statistic), prefix, scale=figure.mean))
        rows.append(cells)
    return Table("Cost of a sample", ["Per sample", *(m.heading for m in metrics)], rows)


def _columns(data: ReportData) -> list[Column]:
    """Those of the tables of parts and modules. The first is also shown as a share."""
    where = Shown.TRAINING_ROWS if data.training else Shown.INFERENCE_ROWS
    return [*metrics_shown(where), PARAMETERS]


def _headings(data: ReportData) -> list[str]:
    first, *others = (column.short_heading or column.heading for column in _columns(data))
    return [first, "Share", *others]


def _cells(name: Cell, row: Row, data: ReportData) -> list[Cell]:
    columns = _columns(data)
    share = row.mean(columns[0]) / (data.total.mean(columns[0]) or 1)
    first, *others = (number(column, row.mean(column)) for column in columns)
    return [name, first, Cell(f"{share:.1%}", share), *others]


def module_table(data: ReportData, depth: int, full_names: bool = False) -> Table | None:
    rows = [
        _cells(Cell(name) if full_names else Cell(name.rpartition(".")[2], indent=level), row, data)
        for name, level, row in _tree(data, "", depth)
    ]
    return Table("Modules", ["Module", *_headings(data)], rows) if rows else None


def _tree(data: ReportData, root: str, depth: int) -> list[tuple[str, int, Row]]:
    """Rows down to `depth`. A parent's own work gets a row, so that its rows sum to it."""
    children = children_of(n for n, row in data.modules.items() if row.figures or row.parameters)

    def below(parent: str, level: int) -> Iterator[tuple[str, int, Row]]:
        names = children.get(parent, []) if level < depth else []
        for name in names:
            yield name, level, data.modules[name]
            yield from below(name, level + 1)
        rest = _remainder(data.modules[parent], [data.modules[name] for name in names])
        if names and (rest.figures or rest.parameters):
            yield f"{parent}.{OWN_WORK}".lstrip("."), level, rest

    return list(below(root, 0))


def _remainder(whole: Row, parts: list[Row]) -> Row:
    """What the whole has beyond its parts. A maximum leaves no such remainder."""
    means = {
        key: figure.mean - sum(part[key].mean for part in parts)
        for key, figure in whole.figures.items()
        if METRICS[key].combine is sum
    }
    return Row(
        {
            m: Summary(mean, 0.0, round(mean), round(mean))
            for m, mean in means.items()
            if mean > 0.01
        },
        whole.parameters - sum(part.parameters for part in parts),
        whole.trainable_parameters - sum(part.trainable_parameters for part in parts),
    )


def record(data: ReportData, section: str, name: str, row: Row) -> dict[str, Any]:
    """One line of CSV."""
    spread = {} if name.endswith(OWN_WORK) else asdict(row["macs"])
    return {
        "model": model_name(data),
        "section": section,
        "name": name,
        **{metric: row[metric].mean for metric in METRICS},
        **{f"macs_{key}": spread.get(key) for key in ("std", "min", "max")},
        "parameters": row.parameters,
        "trainable_parameters": row.trainable_parameters,
        "mode": data.mode,
        "training": data.training,
        "num_samples": data.num_samples,
        "partial": data.partial,
        "lower_bound": bool(data.uncounted),
        "weights": data.method.get("weights"),
        "data": data.method.get("data"),
        "warnings": " ".join(warnings(data)) if section == "total" else None,
        "prompt": data.method.get("prompt"),
        **resource_tables.record(data, section, name),
    }
