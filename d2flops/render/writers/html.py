"""A result as one HTML page that works offline, or as the output of a notebook's cell."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jinja2 import Environment, PackageLoader
from markupsafe import Markup, escape

from d2flops.errors import InputError
from d2flops.render import diagnosis
from d2flops.render.document import Document
from d2flops.render.notes import note_text
from d2flops.render.paths import distinct_names
from d2flops.render.tables import cost, gpu, mismatches, resources, sentences
from d2flops.render.tables.module_lines import EVERY_LEVEL, module_lines
from d2flops.render.tables.paper_columns import heading_of
from d2flops.render.tables.parameter_tree import parameter_tree
from d2flops.render.tables.trade_offs import trade_offs
from d2flops.render.words import FOLD
from d2flops.render.writers.colours import colour_of
from d2flops.results.cost_data import ReportData
from d2flops.results.diagnosis_data import DiagnosisData
from d2flops.results.table_data import ComparisonData

_PLOTTED_IN_A_SWEEP = ("macs", "memory", "latency", "gpu_time")
# The style is here because a notebook has no style sheet of ours.
_FOLD = r'<details class="more" style="display: inline"><summary>\1</summary>: \2</details>'


def _with_folds(value: Any) -> Any:
    """Escape a text, and make each "and 3 more" in it something that opens."""
    return Markup(FOLD.sub(_FOLD, escape(value))) if type(value) is str else value


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=_with_folds,
)


def as_fragment(document: Document, models: ComparisonData) -> str:
    template = _TEMPLATES.get_template("fragment.html")
    return template.render(document=document, trade_offs=_trade_offs(models))


def diagnosis_page(data: DiagnosisData) -> str:
    return _TEMPLATES.get_template("diagnosis.html").render(
        data=data, words=diagnosis, tree=parameter_tree(data), notes=map(note_text, data.notes)
    )


def as_page(document: Document, models: ComparisonData) -> str:
    """The document, with charts and a full breakdown for each of the `models` behind it."""
    from plotly.offline import get_plotlyjs

    reports, layout = models
    names = roots = mismatches.report_names(models)
    if layout is None:
        roots = list(map(sentences.variant_name, reports))
        names = list(map(": ".join, zip(names, roots, strict=True)))
    is_alone = len(reports) == 1 and not (layout and layout.quoted)
    return _TEMPLATES.get_template("page.html").render(
        document=replace(document, tables=[t for t in document.tables if not t.is_breakdown]),
        trade_offs=_trade_offs(models),
        charts=list(_charts(models, names)),
        breakdowns=[
            {"name": "" if is_alone else names[n], **_breakdown(data, roots[n], colour_of(n))}
            for n, data in enumerate(reports)
        ],
        plotly=get_plotlyjs() if reports else "",
    )


def _trade_offs(models: ComparisonData) -> dict[str, Any] | None:
    """A table's figure, if it has one."""
    try:
        data = trade_offs(models)
    except InputError:
        return None
    from d2flops.render.writers.figure import as_figure

    svg = as_figure(data, "svg").decode()
    return {**data._asdict(), "svg": Markup(svg[svg.index("<svg") :])}


def _charts(models: ComparisonData, names: list[str]) -> Iterator[tuple[str, Any]]:
    """The charts that cover all the models, each with its title."""
    from d2flops.render.writers.charts import against_swept_key, distribution

    reports, layout = models
    if layout and (key := layout.swept_key):
        values = distinct_names(layout.swept_values)
        for name, (column, _) in layout.counted_columns().items():
            if name in _PLOTTED_IN_A_SWEEP:
                figure = against_swept_key(reports, column, key, values)
                yield f"{heading_of(column)} against {key}", figure
    if any(len(data.distribution) > 1 for data in reports):
        yield "Cost over the samples", distribution(reports, names)


def _breakdown(data: ReportData, name: str, colour: str) -> dict[str, Any]:
    """The section that shows where one model's cost goes."""
    from d2flops.render.writers.charts import module_tree, time_and_macs

    lines = module_lines(data, EVERY_LEVEL, with_free=True)
    return {
        "colour": colour,
        "tree": module_tree(data, name, colour),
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
