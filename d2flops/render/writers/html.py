"""A document as one offline HTML page, or as a notebook's cell."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader

from d2flops.render.document import Document, Table
from d2flops.render.tables import cost as cost_tables
from d2flops.render.tables import paper as paper_table
from d2flops.render.tables import remarks
from d2flops.render.tables import resources as resource_tables
from d2flops.render.tables.comparison import letters
from d2flops.render.tables.module_lines import EVERY_LEVEL, module_lines
from d2flops.results.cost_data import ReportData
from d2flops.results.table_data import TableLayout

_TEMPLATES = Environment(
    loader=PackageLoader("d2flops.render.writers"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
# The page has all of these further down, whatever was asked for.
_ABRIDGED = ("Modules", "Memory and time by module", "Operators", "Layers")
_PLOTTED = ("macs", "memory", "latency")


class _Chart(NamedTuple):
    """A figure under its heading."""

    title: str
    figure: Any


class _Breakdown(NamedTuple):
    """Where one model's cost goes."""

    #: Empty if the page has no other model.
    name: str
    colour: str
    tree: Any
    operators: Table
    modules: Table
    #: For each row of `modules`.
    is_a_layer: list[bool]
    resources: Table | None


def as_fragment(document: Document) -> str:
    return _TEMPLATES.get_template("fragment.html").render(document=document)


def as_page(document: Document, reports: list[ReportData], layout: TableLayout | None) -> str:
    from plotly.offline import get_plotlyjs

    names = paper_table.row_names(reports)
    if layout is None and len(reports) > 1:
        names = [f"{letter}: {name}" for letter, name in zip(letters(reports), names, strict=True)]
    is_alone = len(reports) == 1
    tables = [table for table in document.tables if table.title not in _ABRIDGED]
    return _TEMPLATES.get_template("page.html").render(
        document=replace(document, tables=tables),
        charts=list(_charts(reports, names, layout)),
        breakdowns=[
            _breakdown(data, "" if is_alone else name, at)
            for at, (data, name) in enumerate(zip(reports, names, strict=True))
        ],
        plotly=get_plotlyjs() if reports else "",
    )


def _charts(
    reports: list[ReportData], names: list[str], layout: TableLayout | None
) -> Iterator[_Chart]:
    from d2flops.render.writers.charts import against_swept_key, distribution

    if layout and (key := layout.swept_key):
        for name, column in paper_table.counted_columns(layout).items():
            if name in _PLOTTED:
                figure = against_swept_key(reports, column, key, layout.swept_values)
                yield _Chart(f"{column.heading} against {key}", figure)
    if any(len(data.distribution) > 1 for data in reports):
        yield _Chart("Cost over the samples", distribution(reports, names))


def _breakdown(data: ReportData, name: str, position: int) -> _Breakdown:
    from d2flops.render.writers.charts import colour_of, module_tree

    lines, colour = module_lines(data, EVERY_LEVEL, with_free=True), colour_of(position)
    return _Breakdown(
        name,
        colour,
        module_tree(data, remarks.model_name(data), colour),
        cost_tables.operator_table(data),
        cost_tables.flat_module_table(data, lines),
        [line.is_a_layer for line in lines],
        resource_tables.module_table(data, EVERY_LEVEL, full_names=True),
    )
