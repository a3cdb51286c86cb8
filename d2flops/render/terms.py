"""The terms that an HTML page explains at its end, for a reader who has not seen the docs."""

from d2flops.results.cost_data import ReportData
from d2flops.results.fit_data import FitData

_OF_COSTS = {
    "MACs": "Multiply-accumulates of convolutions, matrix products and attention. Element-wise "
    "work, NMS and ROI pooling are free.",
    "activations": "The number of elements that those convolutions and products put out.",
    "capacity": "Counted from shapes, with as many proposals and detections as the model allows. "
    "Measured mode counts what real runs did.",
    "fvcore": "What fvcore, the usual counter of detectors, calls FLOPs: the MACs, plus its "
    "prices for norms, upsampling and pooling.",
    "(own)": "What a module does itself, outside the modules that it holds.",
    "backbone": "The part goes by role, and the module by its name in the code. Many models keep "
    "their feature pyramid in the module “backbone”, while the parts put it in the neck, so the "
    "two can differ.",
    "layer": "An innermost module. A convolution that holds its norm is one layer. Layers do not "
    "overlap, so they sum to the model.",
    "≥": "A lower bound: the figure leaves out work that d2flops has no rule for.",
}
_ACTIVATION_MEMORY = {
    "activation memory": "The bytes of the inputs and intermediate tensors that are alive at the "
    "peak, with those kept for the backward pass."
}
_OF_MEMORY = {
    "peak memory": "The most bytes that live tensors take at once, for the sample that needs the "
    "most. A GPU needs more, for its context and workspace.",
    **_ACTIVATION_MEMORY,
}
_OF_GPU_TIME = {
    "kernel": "One operator that the host launches on the GPU. A wait is where the host stops "
    "until the GPU has finished.",
    "bound by": "What takes most of the time: arithmetic, traffic to memory, or the host's "
    "launches and waits.",
    "≈": "An estimate, which was not measured.",
}
_OF_FIT = {
    "tensors": "All that one training step holds at its peak. The indented rows add up to it.",
    **_ACTIVATION_MEMORY,
    "optimizer state": "What the optimizer keeps for each trained parameter, such as momentum.",
    "workspace allowance": "Room for the scratch memory of cuDNN's convolutions.",
    "peak": "The tensors plus that allowance. Compare it with torch.cuda.max_memory_allocated().",
    "reserve": "Room for the CUDA context, and for the gaps between the allocator's blocks.",
    "needed": "The peak plus the reserve. The batch fits if the GPU has this much.",
    "capacity": "Counted from shapes, with as many proposals and matches as the model allows.",
    "(own)": _OF_COSTS["(own)"],
    "guess": "What d2flops was not told and had to assume. The method or a warning says more.",
}


def cost_terms(reports: list[ReportData]) -> dict[str, str]:
    memory = _OF_MEMORY if any(data.memory for data in reports) else {}
    time = _OF_GPU_TIME if any(data.gpu_time for data in reports) else {}
    return _OF_COSTS | memory | time if reports else {}


def fit_terms(data: FitData) -> dict[str, str]:
    return _OF_FIT | (_OF_GPU_TIME if data.gpu_time else {})
