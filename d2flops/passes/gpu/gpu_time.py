"""The time on a GPU, for a cost report and for the training step that `fit` counts."""

from d2flops.gpus.cards import Conditions
from d2flops.gpus.estimate import gpu_time
from d2flops.gpus.kernels import Kernel, Launches
from d2flops.passes.gpu.kernel_pass import launches_of
from d2flops.planning.plan import Plan
from d2flops.recording.capacity.matchers.replay import Matches
from d2flops.results.gpu_data import GpuTime
from d2flops.torch_utils.precision import precision_of

# For each operator of torch's default optimizers: how many tensors of a gradient's size it moves.
_UPDATES = {"sgd": (3, 2, 3, 3), "adam": (2, 3, 2, 4, 2, 2, 2, 4)}


def time_of_a_sample(plan: Plan, batch_size: int | None) -> GpuTime | None:
    """None if every sample that was chosen is unreadable."""
    runs = launches_of(plan)
    return _priced(plan, runs, batch_size or 1) if runs else None


def time_of_a_step(
    plan: Plan, batch_size: int, matches: Matches | None, optimizer: str, gradient_bytes: int
) -> GpuTime:
    """The forward and backward pass on the plan's one batch, and the optimizer's update."""
    (run,) = launches_of(plan, matches)
    update = [Kernel("", "optimizer", 0, n * gradient_bytes) for n in _UPDATES[optimizer]]
    return _priced(plan, [Launches((*run.steps, *update))], batch_size)


def _priced(plan: Plan, runs: list[Launches], batch_size: int) -> GpuTime:
    settings = plan.settings
    assert settings.gpu is not None
    is_half = precision_of(plan.subject.model, settings.precision).endswith("16")
    return gpu_time(settings.gpu, runs, Conditions(is_half, settings.training, batch_size))
