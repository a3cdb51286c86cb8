"""The HTML report's figures, as plotly's JSON."""

import json
from html import escape
from typing import Any

import plotly.graph_objects as go

from d2flops.render.document import abbreviated
from d2flops.render.remarks import model_name
from d2flops.results.cost_data import ReportData

_COLOURS = ["#3b6ea5", "#d9822b", "#4f9d69", "#b5495b", "#7b61a8", "#8a7a5c"]
_BINS = 30


def _finished(figure: go.Figure, height: int) -> Any:
    figure.update_layout(
        template="simple_white",
        height=height,
        margin={"l": 10, "r": 10, "t": 30, "b": 10},
        colorway=_COLOURS,
        font={"family": "system-ui, sans-serif"},
    )
    return json.loads(figure.to_json())


def _text(name: str) -> str:
    return escape(name, quote=False)  # plotly reads a subset of HTML in its labels


def module_tree(data: ReportData) -> Any:
    macs = {
        name: row["macs"].mean for name, row in data.modules.items() if row["macs"].max or not name
    }
    own = dict(macs)
    for name in filter(None, macs):
        own[name.rpartition(".")[0]] = own.get(name.rpartition(".")[0], 0) - macs[name]
    ids = {name: f"m{number}" for number, name in enumerate(macs)}
    tree = go.Treemap(
        ids=list(ids.values()),
        parents=[ids.get(name.rpartition(".")[0], "m0") if name else "" for name in macs],
        labels=[_text(name.rpartition(".")[2] or model_name(data)) for name in macs],
        values=[max(own[name], 0) for name in macs],  # plotly adds the children's
        text=[abbreviated(value) for value in macs.values()],
        hovertext=[_text(name) for name in macs],
        hovertemplate="%{hovertext}<br>%{text} MACs, %{percentRoot:.1%}<extra></extra>",
        maxdepth=4,
        root={"color": "#eef1f5"},
    )
    return _finished(go.Figure(tree), 440)


def distribution(reports: list[ReportData]) -> Any:
    figure = go.Figure()
    largest = max(max(data.distribution, default=0) for data in reports)
    unit, size = next(((u, s) for u, s in (("G", 1e9), ("M", 1e6)) if largest >= s), ("", 1.0))
    for data in reports:
        figure.add_histogram(
            x=[macs / size for macs in data.distribution],
            y=list(data.distribution.values()),
            histfunc="sum",
            nbinsx=_BINS,
            name=_text(model_name(data)),
            opacity=0.8,
            hovertemplate=f"%{{x}} {unit}MACs: %{{y}} images<extra></extra>",
        )
    figure.update_layout(
        barmode="overlay",
        bargap=0.05,
        showlegend=len(reports) > 1,
        legend={"orientation": "h", "y": 1.15},
        xaxis_title=f"{unit}MACs",
        yaxis_title="Images",
    )
    return _finished(figure, 280)
