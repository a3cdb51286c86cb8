"""The figure of accuracy against cost, drawn with matplotlib as PDF or SVG.

It is as wide as a column of a two-column paper. The HTML page shows the same SVG.
"""

import io
import textwrap
from itertools import cycle
from typing import Any

import matplotlib.style
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from d2flops.render.document import AT_LEAST, one_line
from d2flops.render.tables.trade_offs import Point, TradeOffs
from d2flops.render.writers.colours import colour_of
from d2flops.render.writers.label_places import places_for

_STYLE = {
    "font.size": 8,
    "legend.fontsize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8ebef",
    "axes.formatter.useoffset": False,
    "lines.markersize": 4.5,
    "lines.linewidth": 1.1,
    "text.parse_math": False,  # a label's $ is a dollar sign
    "pdf.fonttype": 42,  # publishers refuse matplotlib's usual Type 3 fonts
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "d2flops",  # an equal table gives an equal file
}
_WITHOUT_A_DATE = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
_WIDTH, _HEIGHT = 3.4, 2.7  # inches
#: With more points than this, the figure grows so that their labels have room.
_POINTS_IN_A_COLUMN = 14
_WIDEST_LINEAR_RANGE = 20
_LONGEST_LINE = 28
_INK = "#1d2530"
_MARKERS = "osD^vP"  # so that the series differ in a grey print too
_RING = {"marker": "o", "markersize": 10, "fillstyle": "none", "markeredgewidth": 0.7}


def as_figure(data: TradeOffs, format: str) -> bytes:
    with matplotlib.style.context(["default", _STYLE]):
        _drawn(data).savefig(file := io.BytesIO(), format=format, metadata=_WITHOUT_A_DATE[format])
    return file.getvalue()


def _drawn(data: TradeOffs) -> Figure:
    growth = max(len(data.points) / _POINTS_IN_A_COLUMN, 1) ** 0.5
    figure = Figure((growth * _WIDTH, growth * _HEIGHT), dpi=72, layout="constrained")
    FigureCanvasAgg(figure)
    axes: Any = figure.add_subplot()
    axes.set(xlabel=one_line(data.cost_heading), ylabel=one_line(data.accuracy_heading))
    axes.margins(0.16, 0.12)
    costs = [point.cost for point in data.points]
    if 0 < _WIDEST_LINEAR_RANGE * min(costs) < max(costs):
        axes.set_xscale("log")
        steps = (1, 2, 5) if max(costs) < 300 * min(costs) else (1,)
        axes.xaxis.set_major_locator(LogLocator(subs=steps))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    names = list(dict.fromkeys(point.series for point in data.points if point.series))
    styles = {"": {"color": _INK, "marker": "o"}} | {
        name: {"color": colour_of(number), "marker": marker}
        for (number, name), marker in zip(enumerate(names), cycle(_MARKERS))
    }
    for number, name in enumerate(names):
        line = sorted((p.cost, p.accuracy) for p in data.points if p.series == name)
        axes.plot(*zip(*line, strict=True), color=styles[name]["color"], gid=f"series-{number}")
    for number, point in enumerate(data.points):
        fill = {"markerfacecolor": "white"} if point.is_quoted else {}
        axes.plot(point.cost, point.accuracy, **styles[point.series], **fill)
        if point.is_best:
            axes.plot(point.cost, point.accuracy, color=_INK, gid=f"best-{number}", **_RING)
    _add_legend(figure, {name: styles[name] for name in names}, data)
    figure.canvas.draw()
    figure.set_layout_engine("none")  # the labels are placed for the axes as they are now
    _add_labels(axes, data.points, [styles[point.series]["color"] for point in data.points])
    return figure


def _add_legend(figure: Figure, series: dict[str, Any], data: TradeOffs) -> None:
    entries = list(series.items())
    plain = {"color": _INK, "linestyle": ""}
    if any(point.is_best for point in data.points):
        entries.append(("Best trade-off", plain | _RING))
    if any(point.is_quoted for point in data.points):
        hollow = {"marker": "o", "markerfacecolor": "white"}
        entries.append((f"Quoted ({data.quoted_mark})", plain | hollow))
    if not entries:
        return
    texts = [_wrapped(name) for name, _ in entries]
    longest = max(len(line) for text in texts for line in text.split("\n"))
    legend = figure.legend(
        [Line2D([], [], **style) for _, style in entries],
        ["-"] * len(entries),  # it would leave out a name that starts with an underscore
        loc="outside lower center",
        ncols=max(int(18 * figure.get_figwidth() / (longest + 6)), 1),
        frameon=False,
        columnspacing=1,
        handlelength=1.6,
    )
    for shown, text in zip(legend.get_texts(), texts, strict=True):
        shown.set_text(text)


def _wrapped(name: str) -> str:
    return textwrap.fill(one_line(name), _LONGEST_LINE, break_on_hyphens=False)


def _add_labels(axes: Any, points: list[Point], colours: list[str]) -> None:
    to_data = axes.transData.inverted().transform
    centres = axes.transData.transform([(point.cost, point.accuracy) for point in points])
    lines = [line.get_transform().transform_path(line.get_path()) for line in axes.lines]
    labels = []
    for point, colour in zip(points, colours, strict=True):
        name = point.name + (f" (cost {AT_LEAST.strip()})" if point.is_lower_bound else "")
        labels.append(axes.text(0, 0, _wrapped(name), c=colour, size=6.5, ha="center", va="center"))
    sizes = [label.get_window_extent().size for label in labels]
    for label, place in zip(labels, places_for(sizes, centres, lines, axes.bbox), strict=True):
        label.set_position(to_data(place.box.corners().mean(axis=0)))
        if place.leader is not None:
            ends = to_data(place.leader.vertices).T
            axes.add_artist(Line2D(*ends, color=label.get_color(), linewidth=0.4, zorder=1))
