"""The HTML report's figures, as plotly's JSON. A colour always stands for one model."""

import json
from collections import Counter
from html import escape
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from d2flops.anatomy import largest_modules
from d2flops.render.document import AT_LEAST, formatted, unit_for
from d2flops.render.tables.gpu import macs_by_module
from d2flops.render.tables.module_lines import lower_bound_modules
from d2flops.render.tables.paper_columns import as_number, heading_of, sign_of
from d2flops.render.writers.colours import colour_of
from d2flops.results.columns import COUNT, Column
from d2flops.results.cost_data import ReportData

_GREY = "#8b95a3"
_BINS = 30
_MOST_BARS = 10


def _as_json(figure: go.Figure, height: int, right_margin: int = 10) -> Any:
    figure.update_layout(
        template="simple_white",
        height=height,
        margin={"l": 10, "r": right_margin, "t": 30, "b": 10},
        showlegend=False,
        dragmode=False,  # on a phone, a drag must scroll the page
        font={"family": "system-ui, sans-serif"},
    )
    figure.update_xaxes(fixedrange=True).update_yaxes(fixedrange=True)
    return json.loads(figure.to_json())


def _text(name: str) -> str:
    return escape(name, quote=False)  # plotly reads a subset of HTML in its labels


def module_tree(data: ReportData, name: str, colour: str) -> Any:
    """A treemap of the MACs by module. `name` labels the whole model."""
    costs = {key: row["macs"] for key, row in data.modules.items()}
    macs = {key: cost.mean for key, cost in costs.items() if cost.max or not key}
    own, bounded = dict(macs), lower_bound_modules(data)
    for key in filter(None, macs):
        own[key.rpartition(".")[0]] = own.get(key.rpartition(".")[0], 0) - macs[key]
    ids = {key: f"m{number}" for number, key in enumerate(macs)}
    tree = go.Treemap(
        ids=list(ids.values()),
        parents=[ids.get(key.rpartition(".")[0], "m0") if key else "" for key in macs],
        labels=[_text(key.rpartition(".")[2] or name) for key in macs],
        values=[max(own[key], 0) for key in macs],  # plotly adds the children's
        text=[(AT_LEAST if key in bounded else "") + formatted(macs[key]) for key in macs],
        hovertext=[_text(key) for key in macs],
        hovertemplate="%{hovertext}<br>%{text} MACs, %{percentRoot:.1%}<extra></extra>",
        maxdepth=4,
        root={"color": "#eef1f5"},
    )
    figure = go.Figure(tree, {"treemapcolorway": [colour], "extendtreemapcolors": False})
    return _as_json(figure, 440)


def time_and_macs(data: ReportData, colour: str) -> Any:
    """Bars of the slowest modules' shares of the time on a GPU and of the MACs. None without it."""
    if data.gpu_time is None or not data.gpu_time.ms:
        return None
    by_module = macs_by_module(data)
    times = {name: row.ms for name, row in data.gpu_time.modules.items() if name in by_module}
    largest = largest_modules(times, _MOST_BARS)
    names = [name for name in times if name in largest] or [""]
    macs = [by_module[name] / (by_module[""] or 1) for name in names]
    series = ("Time", [times[name] / times[""] for name in names], colour), ("MACs", macs, _GREY)
    figure = go.Figure()
    for label, shares, fill in series:
        figure.add_bar(
            y=[_text(name or "the model") for name in names],
            x=shares,
            name=label,
            orientation="h",
            marker={"color": fill},
            texttemplate=f"{label} %{{x:.0%}}",
            textposition="outside",
            cliponaxis=False,
            hovertemplate=f"%{{y}}: {label} %{{x:.1%}}<extra></extra>",
        )
    most = max(max(shares, default=0) for _, shares, _ in series)
    figure.update_xaxes(visible=False, range=[0, most])
    figure.update_yaxes(type="category", autorange="reversed")
    return _as_json(figure, 70 + 44 * len(names), right_margin=80)  # for the longest bar's text


def distribution(reports: list[ReportData], names: list[str]) -> Any:
    """A histogram of each model's MACs over the same bins. A single cost is drawn as a line."""
    costs = [macs for data in reports for macs in data.distribution]
    low, high = min(costs), max(costs)
    (suffix, size), width = unit_for(high, COUNT), (high - low) / _BINS
    titles = list(map(_text, names)) if len(reports) > 1 else None
    figure = make_subplots(len(reports), 1, shared_xaxes=True, subplot_titles=titles)
    for row, data in enumerate(reports):
        if len(data.distribution) > 1:
            samples: Counter[float] = Counter()
            for macs, count in data.distribution.items():
                samples[low + (min(int((macs - low) / width), _BINS - 1) + 0.5) * width] += count
            bar_width, near = 0.95 * width, "about "
        else:
            samples, bar_width, near = Counter(data.distribution), width / 8, ""
        bars = go.Bar(
            x=[macs / size for macs in samples],
            y=list(samples.values()),
            width=bar_width / size,
            marker={"color": colour_of(row), "line": {"width": 0}},
            hovertemplate=f"{near}%{{x:,.2f}} {suffix}MACs: %{{y}} samples<extra></extra>",
        )
        figure.add_trace(bars, row + 1, 1)
        figure.update_yaxes(dtick=1 if max(samples.values(), default=0) < 4 else None, row=row + 1)
    figure.update_annotations(font_size=13, x=0, xanchor="left")
    figure.update_xaxes(title_text=f"{suffix}MACs", row=len(reports))
    figure.update_yaxes(title_text="Samples", tickformat=",d", nticks=4)
    return _as_json(figure, 280 if len(reports) == 1 else 70 + 130 * len(reports))


def against_swept_key(
    reports: list[ReportData], column: Column, key: str, values: list[str]
) -> Any:
    """Plot a column against a sweep's values. Values that are no numbers are evenly spaced."""
    numbers = list(map(as_number, values))
    places = [float(n) for n in numbers if n is not None]
    if len(places) < len(values):
        places = list(range(len(values)))
    figures = [data.value(column) for data in reports]
    suffix, size = unit_for(max(filter(None, figures), default=0), column.unit)
    order = sorted(range(len(values)), key=places.__getitem__)
    heights = [None if figure is None else figure / size for figure in figures]
    signs = [sign_of(data, column) for data in reports]
    points = go.Scatter(
        x=[places[row] for row in order],
        y=[heights[row] for row in order],
        text=[signs[row] for row in order],
        hovertext=[_text(values[row]) for row in order],
        hovertemplate=f"%{{hovertext}}: %{{text}}%{{y:,.2f}} {suffix}<extra></extra>",
        mode="lines+markers+text",
        textposition="top center",
        line={"color": _GREY},
        marker={"color": list(map(colour_of, order)), "size": 11},
    )
    figure = go.Figure(points)
    figure.update_xaxes(title_text=_text(key), tickvals=places, ticktext=list(map(_text, values)))
    title = _text(heading_of(column)) + (f" ({suffix})" if suffix else "")
    figure.update_yaxes(title_text=title, rangemode="tozero")
    return _as_json(figure, 340)
