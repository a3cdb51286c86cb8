"""The tables of one cost report."""

from dataclasses import asdict
from typing import Any

from d2flops.anatomy import OWN_WORK
from d2flops.render.document import Cell, Detail, Document, Table, listed, number
from d2flops.render.tables import resources as resource_tables
from d2flops.render.tables.bounds import AT_LEAST, lacks_work
from d2flops.render.tables.module_lines import Line, layer_lines, module_lines
from d2flops.render.tables.remarks import conditions, facts, model_name, warnings
from d2flops.results.cost_data import ReportData, Row
from d2flops.results.metrics import METRICS, PARAMETERS, Column, Shown, metrics_shown

_MOST_SHAPES_SHOWN = 2


def document(data: ReportData, detail: Detail) -> Document:
    sections = {"total": [total_line(data)], "part": part_lines(data)}
    sections["module"] = module_lines(data, detail.depth)
    tables = [
        _totals(data),
        *resource_tables.tables(data),
        _table("Parts", "Part", sections["part"], data, _columns(data)),
        _tree_table(data, sections["module"]),
        resource_tables.module_table(data, detail.depth),
    ]
    if detail.by_operator:
        sections["operator"] = _operator_lines(data)
        tables.append(operator_table(data))
    if detail.by_layer:
        sections["layer"] = layer_lines(data)
        table = _table("Layers", "Layer", sections["layer"], data, [METRICS["macs"], PARAMETERS])
        tables.append(_with_shapes(table, sections["layer"], data))
    return Document(
        model_name(data),
        conditions(data),
        [table for table in tables if table and table.rows],
        warnings(data),
        facts(data),
        [record(data, section, line) for section, lines in sections.items() for line in lines],
    )


def total_line(data: ReportData) -> Line:
    return Line("", data.total, lacks_work(data))


def part_lines(data: ReportData) -> list[Line]:
    return [Line(name, row, lacks_work(data, name)) for name, row in data.parts.items()]


def _operator_lines(data: ReportData) -> list[Line]:
    names = dict.fromkeys([*data.operators, *data.uncounted])
    return [Line(name, data.operators.get(name, Row()), name in data.uncounted) for name in names]


def _totals(data: ReportData) -> Table:
    metrics = metrics_shown(Shown.HEADLINE)
    rows = []
    for statistic in ["mean", "std", "min", "max"] if data.num_samples > 1 else ["mean"]:
        cells = [Cell(statistic if data.num_samples > 1 else "total")]
        prefix = AT_LEAST * (lacks_work(data) and statistic != "std")
        for metric in metrics:
            figure = data.total[metric.key]
            cells.append(number(metric, getattr(figure, statistic), prefix, scale=figure.mean))
        rows.append(cells)
    return Table("Cost of a sample", ["Per sample", *(m.heading for m in metrics)], rows)


def _columns(data: ReportData) -> list[Column]:
    where = Shown.TRAINING_ROWS if data.training else Shown.INFERENCE_ROWS
    return [*metrics_shown(where), PARAMETERS]


def _table(
    title: str, kind: str, lines: list[Line], data: ReportData, columns: list[Column]
) -> Table:
    """The first of the columns is also shown as a share."""
    headings = [column.short_heading or column.heading for column in columns]
    headings.insert(1, "Share of counted" if lacks_work(data) else "Share")
    rows = []
    for line in lines:
        cells = [mean_cell(line, column) for column in columns]
        share = line.row.mean(columns[0]) / (data.total.mean(columns[0]) or 1)
        rows.append([Cell(line.name), cells[0], Cell(f"{share:.1%}", share), *cells[1:]])
    return Table(title, [kind, *headings], rows)


def mean_cell(line: Line, column: Column) -> Cell:
    is_a_bound = line.lacks_work and column is not PARAMETERS
    return number(column, line.row.mean(column), AT_LEAST * is_a_bound)


def module_table(data: ReportData, depth: int) -> Table | None:
    return _tree_table(data, module_lines(data, depth))


def _tree_table(data: ReportData, lines: list[Line]) -> Table | None:
    table = _table("Modules", "Module", lines, data, _columns(data))
    for row, line in zip(table.rows, lines, strict=True):
        row[0] = Cell(line.name.rpartition(".")[2], indent=line.level)
    return table if lines else None


def flat_module_table(data: ReportData, lines: list[Line]) -> Table:
    """With whole names and output shapes, so that it can be sorted and searched."""
    return _with_shapes(_table("All modules", "Module", lines, data, _columns(data)), lines, data)


def operator_table(data: ReportData) -> Table:
    columns = [column for column in _columns(data) if column is not PARAMETERS]
    return _table("Operators", "Operator", _operator_lines(data), data, columns)


def _with_shapes(table: Table, lines: list[Line], data: ReportData) -> Table:
    if data.outputs is None:  # an older report
        return table
    sample = data.outputs.input_size or "the first sample"
    heading = f"Output for {sample}" if data.num_samples > 1 else "Output"
    rows = [
        [*row, Cell(listed(_shapes(line), _MOST_SHAPES_SHOWN))]
        for row, line in zip(table.rows, lines, strict=True)
    ]
    return Table(table.title, [*table.columns, heading], rows, (0, len(table.columns)))


def _shapes(line: Line) -> list[str]:
    return ["x".join(map(str, shape)) or "scalar" for shape in line.shapes]


def record(data: ReportData, section: str, line: Line) -> dict[str, Any]:
    """One line of CSV."""
    name, row = line.name, line.row
    spread = {} if name.endswith(OWN_WORK) else asdict(row["macs"])
    has_parameters = section != "operator"
    return {
        "model": model_name(data),
        "section": section,
        "name": name,
        **{metric: row[metric].mean for metric in METRICS},
        **{f"macs_{key}": spread.get(key) for key in ("std", "min", "max")},
        "parameters": row.parameters if has_parameters else None,
        "trainable_parameters": row.trainable_parameters if has_parameters else None,
        "mode": data.mode,
        "training": data.training,
        "num_samples": data.num_samples,
        "partial": data.partial,
        "lower_bound": line.lacks_work,
        "weights": data.method.get("weights"),
        "data": data.method.get("data"),
        "warnings": " ".join(warnings(data)) if section == "total" else None,
        "prompt": data.method.get("prompt"),
        **resource_tables.record(data, section, name),
        "overrides": data.method.get("overrides"),
        "output_shapes": " ".join(_shapes(line)),
    }
