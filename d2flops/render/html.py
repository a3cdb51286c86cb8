"""A document as one offline HTML page, or as a notebook's cell."""

from dataclasses import replace
from typing import Any

from jinja2 import Environment, PackageLoader

from d2flops.render import cost_tables, resource_tables
from d2flops.render.comparison_tables import labels
from d2flops.render.document import Document
from d2flops.results.cost_data import ReportData

_TEMPLATES = Environment(
    loader=PackageLoader("d2flops.render"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_EVERY_LEVEL = 1000
# The page has every level of these, further down.
_ABRIDGED = ("Modules", "Memory and time by module")
_MODULE_TABLES = {
    "All modules": cost_tables.module_table,
    "Memory and time by module": resource_tables.module_table,
}


def as_fragment(document: Document) -> str:
    return _TEMPLATES.get_template("fragment.html").render(document=document)


def as_page(document: Document, reports: list[ReportData]) -> str:
    from plotly.offline import get_plotlyjs

    from d2flops.render.charts import distribution, module_tree

    alone = len(reports) == 1
    names = [""] if alone else [f"{label}: " for label in labels(reports)]
    charts: list[dict[str, Any]] = [
        {
            "title": f"{name}MACs by module",
            "hint": "Click a module to zoom in, and the bar above it to zoom out.",
            "figure": module_tree(data),
        }
        for name, data in zip(names, reports, strict=True)
    ]
    if reports:
        charts.append(
            {"title": "Cost over the images", "hint": "", "figure": distribution(reports)}
        )
    modules = [
        replace(table, title=name + title)
        for name, data in zip(names, reports, strict=True)
        for title, make in _MODULE_TABLES.items()
        if (table := make(data, _EVERY_LEVEL, full_names=True))
    ]
    others = [table for table in document.tables if table.title not in _ABRIDGED]
    return _TEMPLATES.get_template("page.html").render(
        document=replace(document, tables=others),
        charts=charts,
        modules=modules,
        plotly=get_plotlyjs() if charts else "",
    )
