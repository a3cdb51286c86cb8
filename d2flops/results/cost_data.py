"""The plain data behind a report. Renderers and the JSON format read this."""

from dataclasses import dataclass, field

from d2flops.results.metrics import METRICS, PARAMETERS, Column
from d2flops.results.resource_data import LatencyData, MemoryData
from d2flops.results.summary import Summary

_ZERO = Summary.constant(0)


@dataclass
class Row:
    """The figures of one module, part or operator. A metric that is absent is zero."""

    figures: dict[str, Summary] = field(default_factory=dict)
    parameters: int = 0
    trainable_parameters: int = 0

    def __getitem__(self, metric: str) -> Summary:
        if multiple := METRICS[metric].multiple_of:
            base, factor = multiple
            return self[base].scaled(factor)
        return self.figures.get(metric, _ZERO)

    def mean(self, column: Column) -> float:
        """The one number that stands for this row in a column."""
        return self.parameters if column is PARAMETERS else self[column.key].mean

    @property
    def fixed_macs(self) -> float:
        """The mean of the MACs that no value decides."""
        return self["macs"].mean - self["value_dependent_macs"].mean


@dataclass
class Estimate:
    """Mean MACs over a whole dataset, of which only some images were run."""

    num_images: int
    mean: float
    fixed_mean: float
    #: The 95% interval. Samples that show no spread give none.
    low: float | None
    high: float | None


@dataclass
class FirstOutputs:
    """What the modules returned for the first sample."""

    #: That sample's, as "HxW", if it is known.
    input_size: str | None
    #: By module: the distinct shapes of its tensors.
    shapes: dict[str, list[list[int]]]


@dataclass
class ReportData:
    """All that a cost report says. docs/json.md describes each field."""

    mode: str
    training: bool
    num_samples: int
    #: In `named_modules` order. A row includes its descendants, and "" is the whole model.
    modules: dict[str, Row]
    operators: dict[str, Row] = field(default_factory=dict)
    #: Backbone, neck and head, where the model's family is known.
    parts: dict[str, Row] = field(default_factory=dict)
    #: Other names of a module: second parents, and the name without wrappers.
    aliases: dict[str, str] = field(default_factory=dict)
    uncounted: dict[str, int] = field(default_factory=dict)
    uncounted_modules: dict[str, list[str]] = field(default_factory=dict)
    #: The parts that may hold uncounted work.
    uncounted_parts: list[str] = field(default_factory=list)
    #: Source lines where capacity mode made up a value, and another may cost more.
    unknown_branches: list[str] = field(default_factory=list)
    #: Source lines where the weights themselves decided a shape or a branch.
    weight_branches: list[str] = field(default_factory=list)
    #: "HxW" of the resized and padded image -> samples.
    input_sizes: dict[str, int] = field(default_factory=dict)
    outputs: FirstOutputs | None = None
    #: ROI head -> boxes that reached it.
    boxes: dict[str, Summary] = field(default_factory=dict)
    #: MACs of a sample -> samples.
    distribution: dict[int, int] = field(default_factory=dict)
    estimate: Estimate | None = None
    #: How the figures were obtained: model, weights, data, device and so on.
    method: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    partial: bool = False
    skipped_images: int = 0
    #: The images in a sample. None where that is not known.
    batch_size: int | None = None
    precision: str | None = None
    memory: MemoryData | None = None
    latency: LatencyData | None = None
    #: The pixels decided a shape or a branch, if only in free work such as NMS. It is not saved.
    depends_on_values: bool = field(default=False, compare=False)

    @property
    def total(self) -> Row:
        """The whole model's row."""
        return self.modules[""]
