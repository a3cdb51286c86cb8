"""Every figure that a report can show, each declared once as a `Column`.

Totals, JSON, CSV, the printed tables and the `columns` of a table file all read these declarations.
"""

import enum
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass

from d2flops.costs import CountedOp

#: The suffixes that a figure is shortened with, and their sizes, largest first.
Unit = tuple[tuple[str, float], ...]
COUNT: Unit = (("G", 1e9), ("M", 1e6), ("k", 1e3))  # papers stay in G past 1,000 G
BYTES: Unit = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
MILLISECONDS: Unit = (("ms", 1),)
PER_SECOND: Unit = ()
WHOLE: Unit = (("", float("inf")),)  # it is never shortened


class Shown(enum.Flag):
    """The printed tables in which a column appears. JSON and CSV hold every column."""

    NOWHERE = 0
    #: A report's totals, and a comparison.
    HEADLINE = enum.auto()
    #: The tables of parts and of modules, in inference and in training.
    INFERENCE_ROWS = enum.auto()
    TRAINING_ROWS = enum.auto()


@dataclass(frozen=True)
class Column:
    """A figure of a report, and how it is printed."""

    #: Its name in CSV and in a comparison's differences.
    key: str
    heading: str
    shown: Shown = Shown.NOWHERE
    _: KW_ONLY
    unit: Unit = COUNT
    #: These replace `heading` in the tables of parts and modules, and in a paper's table.
    short_heading: str = ""
    paper_heading: str = ""
    #: A sentence for the caption of a paper's table that shows it.
    meaning: str = ""
    #: For a figure of an optional pass: the field of `ReportData` that holds its result, which for
    #: memory and latency is also the setting. The key is this name, "_" and a field of the result.
    needs: str = ""
    #: What a table file calls such a figure. Without a name, a table file cannot show it.
    table_name: str = ""


@dataclass(frozen=True, kw_only=True)
class Metric(Column):
    """A column that the cost pass adds up from counted operators, for each module and sample."""

    #: How much of it one counted operator has.
    of_op: Callable[[CountedOp], int] | None = None
    #: How the values within a module make the module's own: `sum` or `max`.
    combine: Callable[[Iterable[int]], int] = sum
    #: In place of `of_op`: another metric's key and a factor. Such a metric is not stored.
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
            of_op=lambda op: op.cost.macs,
        ),
        Metric(
            "flops",
            "FLOPs (2×MACs)",
            Shown.HEADLINE,
            paper_heading="FLOPs",
            meaning="FLOPs are twice the multiply-accumulates of convolutions and matrix products.",
            multiple_of=("macs", 2),
        ),
        Metric(
            "fvcore",
            "fvcore FLOPs",
            _HEADLINE_AND_ROWS,
            short_heading="fvcore",
            meaning="fvcore FLOPs count a multiply-add as one, and add norms and upsampling.",
            of_op=lambda op: op.cost.macs + op.cost.other,
        ),
        Metric(
            "activations",
            "Activations",
            _HEADLINE_AND_ROWS,
            meaning="Activations are the elements that convolutions and matrix products put out.",
            of_op=lambda op: op.cost.activations,
        ),
        Metric(
            "value_dependent_macs",
            "Value-dependent",
            meaning="Value-dependent MACs are those after the pixels first decide a shape.",
            of_op=lambda op: op.cost.macs if op.value_dependent else 0,
        ),
        Metric(
            "forward_macs",
            "Forward",
            Shown.TRAINING_ROWS,
            meaning=_OF_EACH_PASS,
            of_op=lambda op: 0 if op.backward else op.cost.macs,
        ),
        Metric(
            "backward_macs",
            "Backward",
            Shown.TRAINING_ROWS,
            meaning=_OF_EACH_PASS,
            of_op=lambda op: op.cost.macs if op.backward else 0,
        ),
    ]
}

PARAMETERS = Column("parameters", "Parameters")
TRAINABLE_PARAMETERS = Column("trainable_parameters", "Trainable parameters")
USED_PARAMETERS = Column(
    "used_parameters",
    "Used parameters",
    short_heading="Used",
    meaning="Used parameters are those that the counted passes read.",
)

#: The figures of the memory and latency passes. They describe the whole model.
RESOURCES = [
    Column(
        "memory_peak",
        "Peak memory",
        Shown.HEADLINE,
        unit=BYTES,
        meaning="Peak memory is that of live tensors, for the sample that needs the most.",
        needs="memory",
        table_name="memory",
    ),
    Column("memory_weights", "Weights", unit=BYTES, needs="memory"),
    Column("memory_gradients", "Gradients", unit=BYTES, needs="memory"),
    Column("memory_activations", "Activation memory", unit=BYTES, needs="memory"),
    Column(
        "latency_median_ms",
        "Median latency",
        Shown.HEADLINE,
        unit=MILLISECONDS,
        paper_heading="Latency",
        meaning="Latency is the median.",
        needs="latency",
        table_name="latency",
    ),
    Column(
        "latency_p90_ms",
        "90th percentile",
        Shown.HEADLINE,
        unit=MILLISECONDS,
        needs="latency",
        table_name="latency_p90",
    ),
    Column(
        "latency_fps",
        "FPS",
        Shown.HEADLINE,
        unit=PER_SECOND,
        meaning="FPS is at the median latency, or over all the frames of a sequence.",
        needs="latency",
        table_name="fps",
    ),
    Column("latency_macs_per_second", "MACs/s", needs="latency"),
    Column("latency_allocator_peak", "Allocator's peak", unit=BYTES, needs="latency"),
]

GPU_TIME = Column(
    "gpu_time_ms",
    "Estimated time",
    Shown.HEADLINE,
    unit=MILLISECONDS,
    needs="gpu_time",
    table_name="gpu_time",
)
#: The figures for a GPU that is named.
ON_A_GPU = [
    GPU_TIME,
    Column("gpu_time_low_ms", "Low end", unit=MILLISECONDS, needs="gpu_time"),
    Column("gpu_time_high_ms", "High end", unit=MILLISECONDS, needs="gpu_time"),
    *(
        Column(
            f"gpu_time_{name}", text, Shown.HEADLINE, unit=unit, needs="gpu_time", table_name=name
        )
        for name, text, unit in [
            ("kernels", "Kernels", WHOLE),
            ("bytes_moved", "Bytes moved", BYTES),
            ("waits", "Waits", WHOLE),
        ]
    ),
]


def stored_metrics() -> list[Metric]:
    """The metrics that a report keeps. The others are worked out from these."""
    return [metric for metric in METRICS.values() if metric.multiple_of is None]


def cost_columns(where: Shown) -> list[Column]:
    """The metrics that this kind of table shows, followed by the parameters."""
    return [*(metric for metric in METRICS.values() if where in metric.shown), PARAMETERS]


def columns_by_table_name() -> dict[str, Column]:
    """The columns that a table file can ask for, by the name that it uses."""
    costs = [*METRICS.values(), PARAMETERS, TRAINABLE_PARAMETERS, USED_PARAMETERS]
    resources = {column.table_name: column for column in RESOURCES + ON_A_GPU if column.table_name}
    return {column.key: column for column in costs} | resources
