"""Print how many small models with known MACs each FLOP counter gets exactly right.

    python benchmarks/accuracy.py

The models are those of tests/support/counting_cases.py. Each tool's figure is converted to the MACs
of convolutions and matrix products, as far as its interface allows. ptflops and thop add bias and
other layers by design, so the number of models within 5% is given too.
"""

import importlib.metadata
import sys
from pathlib import Path

import fvcore.nn
import ptflops
import thop
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import d2flops
from d2flops.cli.console import quiet

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))
from counting_cases import CASES  # noqa: E402


class Closed(nn.Module):
    """Calls a model on stored arguments, so that ptflops does not divide by their batch size."""

    def __init__(self, model, args):
        super().__init__()
        self.model, self.args = model, args

    def forward(self, _):
        return self.model(*self.args)


def traced(analysis):
    """A counter that uses this fvcore-style analysis class, without its prices for norms."""

    def count(model, args):
        operators = analysis(model, args).by_operator()
        return sum(count for name, count in operators.items() if "norm" not in name)

    return count


def pytorch(model, args):
    with FlopCounterMode(display=False) as counter:
        model(*args)
    return counter.get_total_flops() // 2


def with_ptflops(backend):
    def count(model, args):
        closed = Closed(model, args)
        return ptflops.get_model_complexity_info(closed, (1,), False, False, backend=backend)[0]

    return count


COUNTERS = {
    "d2flops `analyze`": ("d2flops", lambda model, args: d2flops.analyze(model, args).macs),
    "d2flops `FlopCountAnalysis`": ("d2flops", traced(d2flops.FlopCountAnalysis)),
    "PyTorch `FlopCounterMode`": ("torch", pytorch),
    "fvcore": ("fvcore", traced(fvcore.nn.FlopCountAnalysis)),
    "ptflops, `aten`": ("ptflops", with_ptflops("aten")),
    "ptflops, `pytorch`": ("ptflops", with_ptflops("pytorch")),
    "thop, Ultralytics' fork": (
        "ultralytics-thop",
        lambda model, args: thop.profile(model, args, verbose=False)[0],
    ),
}


def ratio(count, build):
    """The MACs that `count` finds divided by the true ones, or None if the tool fails."""
    model, args, macs = build()
    try:
        return count(model, args) / macs
    except Exception:
        return None


def main():
    print(f"| counter | version | exact, of {len(CASES)} | within 5% | zero | fails |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    for name, (package, count) in COUNTERS.items():
        with quiet(verbose=False):
            torch.compiler.reset()
            ratios = [ratio(count, build) for build in CASES.values()]
        close = sum(value is not None and abs(value - 1) <= 0.05 for value in ratios)
        version = (
            d2flops.__version__ if package == "d2flops" else importlib.metadata.version(package)
        )
        figures = (ratios.count(1), close, ratios.count(0), ratios.count(None))
        print(f"| {name} | {version} | {' | '.join(map(str, figures))} |")


if __name__ == "__main__":
    main()
