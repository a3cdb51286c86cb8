"""The plain data of a report's memory and latency. docs/json.md describes each field."""

from dataclasses import dataclass, field
from typing import NamedTuple

from d2flops.results.summary import Summary


class TrainingStep(NamedTuple):
    """What `fit` needs beside the peak, since a trainer holds its gradients all the time."""

    gradients: int
    #: By module, with its descendants, when they take the most.
    activations: dict[str, int]
    largest_convolution: int


#: The start of a note, by which a table's caption knows it.
UNREAL_LATENCY = "The latency is not a real model's on real images"


@dataclass
class MemoryData:
    """In bytes. Every field after `peak` describes the sample whose peak is highest."""

    peak: Summary
    weights: int
    gradients: int
    activations: int
    #: The peak before the pixels first decide a shape or a branch.
    fixed_peak: int
    #: The module that is running at the peak.
    module: str
    in_backward: bool
    #: The activations that each module, with its descendants, holds then.
    modules: dict[str, int]
    #: It is not saved.
    step: TrainingStep | None = field(default=None, compare=False)


@dataclass
class LatencyData:
    """The time of one sample, which is a whole batch."""

    median_ms: float
    p90_ms: float
    #: Images, and not batches, at the median. None where the size of a batch is not known.
    fps: float | None
    macs_per_second: float
    #: The interquartile range of the times of equal work, as a share of their median.
    spread: float
    runs: int
    device: str
    threads: int
    #: From a separate pass: the mean forward time of each module, with its descendants.
    modules: dict[str, float]
    #: From that pass too. None in inference.
    backward_ms: float | None = None
    #: The most bytes that a GPU's allocator gave out for the model and its run.
    allocator_peak: int | None = None
