"""The document of one cost report: its totals, parts, modules, operators and layers."""

from dataclasses import asdict, replace
from typing import Any

from d2flops.render.document import AT_LEAST, Cell, Detail, Document, Table, number, share
from d2flops.render.method import method_text
from d2flops.render.tables import gpu, resources, sentences
from d2flops.render.tables.module_lines import EVERY_LEVEL, Line, module_lines
from d2flops.render.terms import cost_terms
from d2flops.render.words import listed
from d2flops.results.columns import (
    METRICS,
    PARAMETERS,
    USED_PARAMETERS,
    Column,
    Metric,
    Shown,
    cost_columns,
)
from d2flops.results.cost_data import ReportData, Row

_MOST_SHAPES = 2


def document(data: ReportData, detail: Detail) -> Document:
    lines = {"total": [part_line(data, "")], "part": [part_line(data, part) for part in data.parts]}
    lines["module"] = module_lines(data, detail.depth)
    tables = [
        _totals(data),
        *resources.tables(data),
        replace(_table("Parts", "Part", lines["part"], data), is_breakdown=False),
        module_tree(data, lines["module"]),
        resources.module_table(data, detail.depth),
    ]
    if detail.by_operator:
        lines["operator"] = _operator_lines(data)
        tables.append(operator_table(data))
    if detail.by_layer:
        every_line = module_lines(data, EVERY_LEVEL, with_free=True)
        layers = lines["layer"] = [line for line in every_line if line.is_layer]
        table = _table("Layers", "Layer", layers, data, [METRICS["macs"], PARAMETERS])
        tables.append(_with_shapes(table, layers, data))
    tables += gpu.tables(data, detail.depth)
    return Document(
        sentences.model_name(data),
        sentences.conditions(data),
        [table for table in tables if table.rows],
        sentences.warnings(data),
        sentences.footer(data),
        [csv_row(data, section, line) for section in lines for line in lines[section]],
        terms=cost_terms([data]),
    )


def part_line(data: ReportData, part: str) -> Line:
    """The line of one part, which is zero if the model lacks it. The part "" is the whole model."""
    row = data.parts.get(part, Row()) if part else data.total
    return Line(part, row, data.is_lower_bound(part))


def _operator_lines(data: ReportData) -> list[Line]:
    names = dict.fromkeys([*data.operators, *data.uncounted])
    return [Line(name, data.operators.get(name, Row()), name in data.uncounted) for name in names]


def _totals(data: ReportData) -> Table:
    metrics, rows = _metrics(cost_columns(Shown.HEADLINE)), []
    for statistic in ["mean", "std", "min", "max"] if data.num_samples > 1 else ["mean"]:
        cells = [Cell(statistic if data.num_samples > 1 else "total")]
        prefix = AT_LEAST if data.is_lower_bound() and statistic != "std" else ""
        for metric in metrics:
            figure = data.total[metric.key]
            cells.append(number(getattr(figure, statistic), metric.unit, prefix, scale=figure.mean))
        rows.append(cells)
    headings = ["Per sample", *(metric.heading for metric in metrics)]
    return Table("Cost of a sample", headings, rows, is_summary=True)


def _row_columns(data: ReportData) -> list[Column]:
    columns = cost_columns(Shown.TRAINING_ROWS if data.training else Shown.INFERENCE_ROWS)
    return [*columns, USED_PARAMETERS] if data.has_unused_parameters else columns


def _metrics(columns: list[Column]) -> list[Column]:
    return [column for column in columns if isinstance(column, Metric)]


def _table(
    title: str, kind: str, lines: list[Line], data: ReportData, columns: list[Column] | None = None
) -> Table:
    """A row for each line. The first of the columns is also shown as a share of the model's."""
    columns = columns or _row_columns(data)
    headings = [column.short_heading or column.heading for column in columns]
    headings.insert(1, "Share of counted" if data.is_lower_bound() else "Share")
    rows = []
    for line in lines:
        cells = [mean_cell(line, column) for column in columns]
        cells.insert(1, share(line.row.mean(columns[0]), data.total.mean(columns[0])))
        rows.append([Cell(line.name), *cells])
    return Table(title, [kind, *headings], rows, is_breakdown=True)


def mean_cell(line: Line, column: Column) -> Cell:
    """The line's figure in one column, with a sign if it is a lower bound."""
    prefix = AT_LEAST if line.is_lower_bound and isinstance(column, Metric) else ""
    return number(line.row.mean(column), column.unit, prefix)


def module_tree(data: ReportData, lines: list[Line]) -> Table:
    """The modules under their short names, indented by their level."""
    table = _table("Modules", "Module", lines, data)
    for row, line in zip(table.rows, lines, strict=True):
        row[0] = Cell(line.name.rpartition(".")[2], indent=line.level)
    return table


def flat_module_table(data: ReportData, lines: list[Line]) -> Table:
    """The modules with their whole names and output shapes, so that they can be sorted."""
    return _with_shapes(_table("All modules", "Module", lines, data), lines, data)


def operator_table(data: ReportData) -> Table:
    columns = _metrics(_row_columns(data))
    return _table("Operators", "Operator", _operator_lines(data), data, columns)


def _with_shapes(table: Table, lines: list[Line], data: ReportData) -> Table:
    if data.outputs is None:  # an older report has none
        return table
    sample = data.outputs.input_size or "the first sample"
    table.text_columns = (0, len(table.columns))
    table.columns.append(f"Output for {sample}" if data.num_samples > 1 else "Output")
    for row, line in zip(table.rows, lines, strict=True):
        row.append(Cell(listed(_shapes(line), _MOST_SHAPES)))
    return table


def _shapes(line: Line) -> list[str]:
    return ["x".join(map(str, shape)) or "scalar" for shape in line.shapes]


def csv_row(data: ReportData, section: str, line: Line) -> dict[str, Any]:
    """One line of CSV. `section` is "total", "part", "module", "operator" or "layer"."""
    row, method = line.row, method_text(data.method)
    spread = {} if line.is_own_work else asdict(row["macs"])
    has_parameters = section != "operator"
    return {
        "model": sentences.model_name(data),
        "section": section,
        "name": line.name,
        **{metric: row[metric].mean for metric in METRICS},
        **{f"macs_{key}": spread.get(key) for key in ("std", "min", "max")},
        "parameters": row.parameters if has_parameters else None,
        "trainable_parameters": row.trainable_parameters if has_parameters else None,
        "mode": data.mode,
        "training": data.training,
        "num_samples": data.num_samples,
        "partial": data.partial,
        "lower_bound": line.is_lower_bound,
        "weights": method.get("weights"),
        "data": method.get("data"),
        "warnings": " ".join(sentences.warnings(data)) if section == "total" else None,
        "prompt": method.get("prompt"),
        **resources.csv_columns(data, section, line.name),
        "overrides": method.get("overrides"),
        "output_shapes": " ".join(_shapes(line)),
        "used_parameters": row.used_parameters,
        "inputs": method.get("inputs"),
        "sequence": data.sequence is not None,
        **gpu.csv_columns(data, line.name if section != "part" and has_parameters else None),
    }
