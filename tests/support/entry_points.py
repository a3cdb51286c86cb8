"""Every way to have d2flops run a model `m` on a batch of images `x`."""

import torch

import d2flops
from d2flops.compat import classy, ptflops
from d2flops.compat.profile_conv import ProfileConv
from d2flops.hooks.lightning import profile_fvcore

ENTRY_POINTS = {
    "measured": lambda m, x: d2flops.analyze(m, x).macs,
    "capacity": lambda m, x: d2flops.analyze(m, x, mode="capacity").macs,
    "training": lambda m, x: d2flops.analyze(m, x, training=True).macs,
    "training at capacity": lambda m, x: d2flops.analyze(m, x, training=True, mode="capacity").macs,
    "memory": lambda m, x: d2flops.analyze(m, x, training=True, memory=True).peak_memory,
    "dataset": lambda m, x: (
        d2flops.analyze_dataset(m, torch.utils.data.DataLoader([x, x], None)).macs
    ),
    "trace": lambda m, x: d2flops.FlopCountAnalysis(m, x).total(),
    "flop_count_operators": d2flops.flop_count_operators,
    "activation_count_operators": d2flops.activation_count_operators,
    "find_unused_parameters": d2flops.find_unused_parameters,
    "diagnose_parameters": lambda m, x: d2flops.diagnose_parameters(m, [x, x]).reasons,
    "ptflops": lambda m, x: ptflops.get_model_complexity_info(
        m, (1,), input_constructor=lambda _: x
    ),
    "ptflops aten": lambda m, x: ptflops.get_model_complexity_info(m, (3, 2, 2), backend="aten"),
    "ProfileConv": lambda m, x: ProfileConv(m)(x),
    "Classy Vision": lambda m, x: classy.compute_flops(m, (3, 2, 2)),
    "profile_fvcore": lambda m, x: profile_fvcore(m, (3, 2, 2))[1],
    "count": lambda m, x: d2flops.count(m, shape=(2, 2)).macs,
    "diagnose on data": lambda m, x: d2flops.diagnose_parameters(m, shape=(2, 2)).reasons,
}
