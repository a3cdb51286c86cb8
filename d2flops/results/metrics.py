"""The one table of metrics. Totals, JSON and every other format read it, and list none."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from d2flops.costs import CountedOp

#: The suffixes that a figure is shortened with, and their sizes, largest first.
Unit = tuple[tuple[str, float], ...]

# Past 1,000 G a count stays in G, as it does in papers.
COUNT: Unit = (("G", 1e9), ("M", 1e6), ("k", 1e3))
BYTES: Unit = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))


class Shown(enum.Flag):
    """The printed tables in which a column appears. JSON and CSV hold every column."""

    NOWHERE = 0
    #: The totals of a report, and a comparison.
    HEADLINE = enum.auto()
    #: The tables of parts and of modules.
    INFERENCE_ROWS = enum.auto()
    TRAINING_ROWS = enum.auto()


@dataclass(frozen=True)
class Column:
    """A figure that every module has, and how it is printed."""

    #: Its name in JSON, in CSV and in `Report.total`.
    key: str
    heading: str
    shown: Shown = Shown.NOWHERE
    #: Takes the heading's place in the tables of parts and modules.
    short_heading: str = ""
    unit: Unit = COUNT
    #: A sentence for the caption of a table that shows it.
    meaning: str = ""


@dataclass(frozen=True)
class Metric(Column):
    """A column that has a value for each sample."""

    #: How much of it one charge holds. A metric that is a multiple of another has none.
    of_op: Callable[[CountedOp], int] | None = None
    #: How the values within a module make that module's: `sum` or `max`.
    combine: Callable[[Iterable[int]], int] = sum
    #: The key of another metric, and the factor that gives this one. It is then not stored.
    multiple_of: tuple[str, int] | None = None


_HEADLINE_AND_ROWS = Shown.HEADLINE | Shown.INFERENCE_ROWS
_OF_EACH_PASS = "Each pass is given in multiply-accumulates."

METRICS = {
    metric.key: metric
    for metric in [
        Metric(
            "macs",
            "MACs",
            _HEADLINE_AND_ROWS | Shown.TRAINING_ROWS,
            meaning="MACs are the multiply-accumulates of convolutions and matrix products.",
            of_op=lambda charge: charge.cost.macs,
        ),
        Metric(
            "flops",
            "FLOPs (2×MACs)",
            Shown.HEADLINE,
            meaning="FLOPs are twice the multiply-accumulates of convolutions and matrix products.",
            multiple_of=("macs", 2),
        ),
        Metric(
            "fvcore",
            "fvcore FLOPs",
            _HEADLINE_AND_ROWS,
            short_heading="fvcore",
            meaning="fvcore FLOPs count a multiply-add as one, and add norms and upsampling.",
            of_op=lambda charge: charge.cost.macs + charge.cost.other,
        ),
        Metric(
            "activations",
            "Activations",
            _HEADLINE_AND_ROWS,
            meaning="Activations are the elements that convolutions and matrix products put out.",
            of_op=lambda charge: charge.cost.activations,
        ),
        Metric(
            "value_dependent_macs",
            "Value-dependent",
            meaning="Value-dependent MACs are those after the pixels first decide a shape.",
            of_op=lambda charge: charge.cost.macs if charge.value_dependent else 0,
        ),
        Metric(
            "forward_macs",
            "Forward",
            Shown.TRAINING_ROWS,
            meaning=_OF_EACH_PASS,
            of_op=lambda charge: 0 if charge.backward else charge.cost.macs,
        ),
        Metric(
            "backward_macs",
            "Backward",
            Shown.TRAINING_ROWS,
            meaning=_OF_EACH_PASS,
            of_op=lambda charge: charge.cost.macs if charge.backward else 0,
        ),
    ]
}
PARAMETERS = Column("parameters", "Parameters")


def stored_metrics() -> list[Metric]:
    """Those that a report keeps. The others are worked out from them."""
    return [metric for metric in METRICS.values() if metric.multiple_of is None]


def metrics_shown(where: Shown) -> list[Metric]:
    return [metric for metric in METRICS.values() if where in metric.shown]
