"""The plain data behind a cost report, with its memory and latency. See docs/json.md."""

from dataclasses import dataclass, field
from typing import NamedTuple

from d2flops.results.columns import METRICS, Column, Metric
from d2flops.results.gpu_data import GpuTime
from d2flops.results.method import Method, SavedMethod
from d2flops.results.notes import Note
from d2flops.results.summary import Summary

_ZERO = Summary.constant(0)


@dataclass
class Row:
    """The figures of one module, part or operator. A metric that is absent is zero."""

    figures: dict[str, Summary] = field(default_factory=dict)
    parameters: int = 0
    trainable_parameters: int = 0
    #: Those that some sample's pass read. None for an operator, or in an older report.
    used_parameters: int | None = None

    def __getitem__(self, metric: str) -> Summary:
        if multiple := METRICS[metric].multiple_of:
            base, factor = multiple
            return self[base].scaled(factor)
        return self.figures.get(metric, _ZERO)

    def mean(self, column: Column) -> float:
        """A metric's mean over the samples, or a number of parameters."""
        return self[column.key].mean if isinstance(column, Metric) else getattr(self, column.key)

    @property
    def fixed_macs(self) -> float:
        """The mean of the MACs that are not value-dependent."""
        return self["macs"].mean - self["value_dependent_macs"].mean


@dataclass
class Estimate:
    """The mean MACs of a whole dataset, of which only some images were run."""

    num_images: int
    mean: int | float  # exact where all the images cost the same
    fixed_mean: int | float
    #: The 95% interval. There is none if all the samples cost the same.
    low: int | float | None
    high: int | float | None


@dataclass
class SequenceCost:
    """The MACs of a sequence's frames."""

    first: int
    last: int
    #: The mean once the model has settled. None if the cost grows, or there is only one frame.
    steady: int | float | None
    #: What each of the later frames adds to the one before. None if they are too few to tell.
    growth: int | float | None


@dataclass
class FirstOutputs:
    """The shapes that the modules returned for the first sample."""

    #: That sample's size as "HxW", if it is known.
    input_size: str | None
    #: For each module, the distinct shapes of the tensors that it returned.
    shapes: dict[str, list[list[int]]]


class TrainingStep(NamedTuple):
    """The sizes that `fit` needs beside the peak, as a trainer holds its gradients all the time."""

    gradients: int
    #: What each module holds, with its descendants, at the moment when activations take the most.
    activations: dict[str, int]
    #: Its input, weight and output together.
    largest_convolution: int


@dataclass
class MemoryData:
    """Live tensor bytes. Every field after `peak` describes the sample whose peak is highest."""

    peak: Summary
    weights: int
    gradients: int
    activations: int
    #: The peak before the pixels first decide a shape or a branch.
    fixed_peak: int
    #: The module that is running at the peak.
    module: str
    in_backward: bool
    #: The activations that each module, with its descendants, holds at the peak.
    modules: dict[str, int] = field(default_factory=dict)
    #: This is not saved.
    step: TrainingStep | None = field(default=None, compare=False)


@dataclass
class LatencyData:
    """The time that one sample takes. A sample is a whole batch."""

    median_ms: float
    p90_ms: float
    #: Images per second, at the median or over a whole sequence. None for an unknown batch size.
    fps: float | None
    macs_per_second: float
    #: The interquartile range of the times of equal work, as a share of their median.
    spread: float
    runs: int
    device: str
    threads: int
    #: The mean forward time of each module with its descendants, from separate runs.
    modules: dict[str, float] = field(default_factory=dict)
    #: From those runs too. None in inference.
    backward_ms: float | None = None
    #: The most bytes that a GPU's allocator gave out for the model and one run.
    allocator_peak: int | None = None
    #: On CUDA, whether each of "tf32_matmul", "tf32_convolution" and "cudnn_benchmark" was on.
    cuda_settings: dict[str, bool] | None = None


@dataclass
class ReportData:
    """Everything that a cost report says."""

    mode: str
    training: bool
    num_samples: int
    #: In `named_modules` order. A row includes its descendants, and "" is the whole model.
    modules: dict[str, Row]
    operators: dict[str, Row] = field(default_factory=dict)
    #: Backbone, neck and head, where they are known.
    parts: dict[str, Row] = field(default_factory=dict)
    #: Other names of a module: under a second parent, and without wrappers such as DDP.
    aliases: dict[str, str] = field(default_factory=dict)
    #: The operators that have no formula, with their calls and the modules that made them.
    uncounted: dict[str, int] = field(default_factory=dict)
    uncounted_modules: dict[str, list[str]] = field(default_factory=dict)
    #: The parts that may hold such operators.
    uncounted_parts: list[str] = field(default_factory=list)
    #: Source lines where capacity mode made up a value, and another value may cost more.
    unknown_branches: list[str] = field(default_factory=list)
    #: Source lines where the weights themselves decided a shape or a branch.
    weight_branches: list[str] = field(default_factory=list)
    #: The number of samples of each resized and padded size, which is written as "HxW".
    input_sizes: dict[str, int] = field(default_factory=dict)
    outputs: FirstOutputs | None = None
    #: The number of boxes that reached each ROI head.
    boxes: dict[str, Summary] = field(default_factory=dict)
    #: The number of samples that cost each number of MACs.
    distribution: dict[int, int] = field(default_factory=dict)
    estimate: Estimate | None = None
    sequence: SequenceCost | None = None
    method: Method | SavedMethod = field(default_factory=Method)
    versions: dict[str, str] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    #: Ctrl-C stopped the count before its last sample.
    partial: bool = False
    skipped_images: int = 0
    #: The images in a sample. None where that is not known.
    batch_size: int | None = None
    precision: str | None = None
    memory: MemoryData | None = None
    latency: LatencyData | None = None
    gpu_time: GpuTime | None = None
    #: The pixels decided a shape or a branch, if only in free work such as NMS. This is not saved.
    depends_on_values: bool = field(default=False, compare=False)
    #: The attributes in which the model left state, which was then undone. This is not saved.
    changed_state: list[str] = field(default_factory=list, compare=False)

    @property
    def has_unused_parameters(self) -> bool:
        """Whether some parameters are known to have been read by no sample's pass."""
        return self.total.used_parameters not in (None, self.total.parameters)

    @property
    def total(self) -> Row:
        """The whole model's row."""
        return self.modules[""]

    def value(self, column: Column, part: str = "") -> float | None:
        """A column's figure for one part, or for the whole model. None if the report lacks it."""
        if not column.needs:
            row = self.parts.get(part) if part else self.total
            return None if row is None else row.mean(column)
        name = column.key.removeprefix(f"{column.needs}_")
        value = getattr(getattr(self, column.needs), name, None)
        return value.max if isinstance(value, Summary) else value  # the highest peak must fit

    def is_lower_bound(self, part: str = "") -> bool:
        """Whether the metrics of one part, or of the whole model, leave out uncounted operators."""
        return part in self.uncounted_parts if part else bool(self.uncounted)
