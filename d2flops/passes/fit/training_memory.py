"""What a trainer holds on a GPU, from the tensors of one forward and backward pass."""

from collections import Counter
from typing import NamedTuple

from d2flops.anatomy import OWN_WORK, children_of
from d2flops.results.cost_data import ReportData
from d2flops.results.resource_data import TrainingStep

# The tensors that each optimizer keeps for a parameter.
_OPTIMIZER_STATES = {"sgd": 1, "adam": 2}
_CUDA_CONTEXT = 1 << 29
_FRAGMENTATION = 0.1
ALLOWANCE_RULE = "for the kernels' workspace: the largest convolution's input, weight and output"
RESERVE_RULE = (
    f"{_CUDA_CONTEXT >> 20} MiB for the CUDA context, and {_FRAGMENTATION:.0%} of the peak for "
    "fragmentation. Other processes and evaluation during training are left out."
)
_MOST_CONSUMERS = 6
_LARGEST_SHARE = 0.25


class Trainer(NamedTuple):
    """What it keeps beside the model."""

    optimizer: str
    ddp: bool
    keeps_an_average: bool


class Need(NamedTuple):
    """The memory of training with one batch, in bytes."""

    split: dict[str, int]
    allowance: int
    largest_consumers: dict[str, int]

    @property
    def peak(self) -> int:
        """The tensors and the kernels' workspace."""
        return sum(self.split.values()) + self.allowance

    @property
    def reserve(self) -> int:
        """For the CUDA context, and for the gaps between the allocator's blocks."""
        return _CUDA_CONTEXT + round(_FRAGMENTATION * self.peak)

    @property
    def total(self) -> int:
        """What the GPU must have."""
        return self.peak + self.reserve


def need_of(data: ReportData, trainer: Trainer) -> Need:
    """Trainers differ in when they drop their gradients, so these are taken to be always held."""
    assert data.memory is not None and data.memory.step is not None
    weights, step = data.memory.weights, data.memory.step
    activations = step.activations.get("", 0)
    # Adam's update makes one more tensor for each parameter, once the activations are gone.
    update = max(step.gradients - activations, 0) * (trainer.optimizer == "adam")
    split = {
        "weights": weights,
        "gradients": step.gradients,
        "optimizer": _OPTIMIZER_STATES[trainer.optimizer] * step.gradients + update,
        "ddp_buckets": step.gradients * trainer.ddp,
        "moving_average": weights * trainer.keeps_an_average,
        "activations": activations,
    }
    return Need(split, step.largest_convolution, _largest_consumers(step))


def _largest_consumers(step: TrainingStep) -> dict[str, int]:
    """Modules that do not overlap. One with a large share gives way to its children and its own."""
    held, children = step.activations, children_of(step.activations)

    def split_up(name: str) -> dict[str, int]:
        if name not in children or held[name] <= _LARGEST_SHARE * held[""]:
            return {name or OWN_WORK: held[name]}
        inner = {key: size for child in children[name] for key, size in split_up(child).items()}
        return inner | {f"{name}.{OWN_WORK}".lstrip("."): held[name] - sum(inner.values())}

    return dict((+Counter(split_up("") if held else {})).most_common(_MOST_CONSUMERS))
