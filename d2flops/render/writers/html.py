"""A document as one HTML page that works offline, or as the output of a notebook's cell."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jinja2 import Environment, PackageLoader

from d2flops.render.document import Document
from d2flops.render.tables import cost, gpu, mismatches, paper, resources, sentences
from d2flops.render.tables.module_lines import EVERY_LEVEL, module_lines
from d2flops.results.cost_data import ReportData
from d2flops.results.table_data import ComparisonData

_TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_PLOTTED_IN_A_SWEEP = ("macs", "memory", "latency", "gpu_time")


def as_fragment(document: Document) -> str:
    return _TEMPLATES.get_template("fragment.html").render(document=document)


def as_page(document: Document, models: ComparisonData) -> str:
    """The document, with charts and a full breakdown for each of the `models` behind it."""
    from plotly.offline import get_plotlyjs

    reports = models.reports
    names = list(map(sentences.variant_name, reports))
    if models.layout is None:
        names = list(map(": ".join, zip(mismatches.report_names(models), names, strict=True)))
    return _TEMPLATES.get_template("page.html").render(
        document=replace(document, tables=[t for t in document.tables if not t.is_breakdown]),
        charts=list(_charts(models, names)),
        breakdowns=[
            _breakdown(data, names[position] if len(reports) > 1 else "", position)
            for position, data in enumerate(reports)
        ],
        plotly=get_plotlyjs() if reports else "",
    )


def _charts(models: ComparisonData, names: list[str]) -> Iterator[tuple[str, Any]]:
    """The charts that cover all the models, each with its title."""
    from d2flops.render.writers.charts import against_swept_key, distribution

    reports, layout = models
    if layout and (key := layout.swept_key):
        for name, (column, _) in layout.counted_columns().items():
            if name in _PLOTTED_IN_A_SWEEP:
                figure = against_swept_key(reports, column, key, layout.swept_values)
                yield f"{paper.heading_of(column)} against {key}", figure
    if any(len(data.distribution) > 1 for data in reports):
        yield "Cost over the samples", distribution(reports, names)


def _breakdown(data: ReportData, name: str, position: int) -> dict[str, Any]:
    """The section that shows where one model's cost goes. `name` is empty if there is no other."""
    from d2flops.render.writers.charts import colour_of, module_tree, time_and_macs

    lines, colour = module_lines(data, EVERY_LEVEL, with_free=True), colour_of(position)
    return {
        "name": name,
        "colour": colour,
        "tree": module_tree(data, sentences.model_name(data), colour),
        "operators": cost.operator_table(data),
        "modules": cost.flat_module_table(data, lines),
        "is_layer": [line.is_layer for line in lines],
        "shares": time_and_macs(data, colour),
        "resources": [
            resources.module_table(data, EVERY_LEVEL, full_names=True),
            gpu.module_table(data, EVERY_LEVEL, full_names=True),
            *([gpu.sync_table(data.gpu_time, most=None)] if data.gpu_time else []),
        ],
    }
