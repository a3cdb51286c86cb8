"""Interrupts d2flops at seeded moments, and checks what each one leaves.

Usage: interrupted_runs.py TIMES [SEED]. It prints how many runs were cut short.
"""

import random
import signal
import sys
import time

import torch
from untidy import Untidy, fingerprint

import d2flops

RUNS = [
    lambda m, x: d2flops.analyze_dataset(m, [x, x]),
    lambda m, x: d2flops.analyze_dataset(m, [x, x], mode="capacity"),
    lambda m, x: d2flops.analyze_dataset(m, [x], training=True),
    lambda m, x: d2flops.diagnose_parameters(m, [x]),
    lambda m, x: d2flops.FlopCountAnalysis(m, x).total(),
    lambda m, x: d2flops.count(m, shape=(2, 2)),
]


class WrappedInEachRun(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x


def torch_settings():
    return {
        "classes": [dict(vars(cls)) for cls in (torch.Tensor, WrappedInEachRun)],
        "tracing": torch.jit.is_tracing(),
        "threads": (torch.get_num_threads(), torch.autograd.is_multithreading_enabled()),
        "switches": (
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.mha.get_fastpath_enabled(),
            torch.is_autocast_cache_enabled(),
            torch._C._get_graph_executor_optimize(),
        ),
        "dispatch keys": str(torch._C._dispatch_tls_local_include_set()),
        "keys left out": str(torch._C._dispatch_tls_local_exclude_set()),
        "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGALRM)],
    }


def seconds_of(run, model, x):
    start = time.perf_counter()
    run(model, x)
    return time.perf_counter() - start


def main(times, seed=0):
    sent = []

    def interrupt(*_):
        sent.append(True)
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    torch.use_deterministic_algorithms(True)
    model, x, moments = Untidy(), torch.rand(2, 3, 2, 2), random.Random(seed)
    lengths = [min(seconds_of(run, model, x) for _ in range(3)) for run in RUNS]
    expected = d2flops.analyze(model, x, training=True).to_dict()
    before, cut_short = (fingerprint(model, x), torch_settings()), 0
    while cut_short < times:
        index = moments.randrange(len(RUNS))
        sent.clear()
        try:
            signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-5, lengths[index]))
            RUNS[index](model, x)
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert not sent, f"run {index} swallowed an interrupt"
        except KeyboardInterrupt as error:
            cut_short += 1
            # Checked while the traceback still keeps every frame alive, as in a notebook.
            after = fingerprint(model, x), torch_settings()
            if after != before:
                raise AssertionError(f"run {index} left {changes(before, after)}") from error
    assert d2flops.analyze(model, x, training=True).to_dict() == expected
    print(cut_short)


def changes(before, after):
    old, new = before[0] | before[1], after[0] | after[1]
    return [name for name in old if old[name] != new[name]]


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
