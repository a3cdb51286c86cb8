"""Working out what a trainer holds on a GPU from the tensors of one forward and backward pass."""

from d2flops.anatomy import largest_modules
from d2flops.results.cost_data import ReportData
from d2flops.results.fit_data import STEADY_FRAGMENTATION, VARYING_FRAGMENTATION, Need

# The tensors that each optimizer keeps for a parameter.
_OPTIMIZER_STATES = {"sgd": 1, "adam": 2}
_MOST_CONSUMERS = 6


def need_of(
    data: ReportData, optimizer: str, ddp: bool, keeps_an_average: bool, inputs_vary: bool
) -> Need:
    """What training needs, given the memory pass's report on one step.

    Trainers differ in when they drop their gradients, so these are taken to be always held.
    """
    assert data.memory is not None and data.memory.step is not None
    weights, step = data.memory.weights, data.memory.step
    activations = step.activations.get("", 0)
    # Adam's update makes one more tensor for each parameter, once the activations are gone.
    update = max(step.gradients - activations, 0) if optimizer == "adam" else 0
    split = {
        "weights": weights,
        "gradients": step.gradients,
        "optimizer": _OPTIMIZER_STATES[optimizer] * step.gradients + update,
        "ddp_buckets": step.gradients if ddp else 0,
        "moving_average": weights if keeps_an_average else 0,
        "activations": activations,
    }
    varies = inputs_vary or data.depends_on_values
    fragmentation = VARYING_FRAGMENTATION if varies else STEADY_FRAGMENTATION
    consumers = largest_modules(step.activations, _MOST_CONSUMERS)
    return Need(split, step.largest_convolution, consumers, fragmentation)
