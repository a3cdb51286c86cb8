"""What differs between the versions of torch."""

import pytest
import torch
from helpers import TINY, python

import d2flops


def test_an_older_torch_is_refused_by_name():
    script = f"""
import sys, torch
torch.__version__ = "2.1.2+cu118"
from d2flops.cli.main import main
sys.exit(main(["analyze", {TINY!r}]))
"""
    done = python("-c", script)
    assert (done.returncode, done.stdout) == (2, "")
    assert "2.4 or later" in done.stderr and "2.1.2+cu118" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("mode", ["measured", "capacity"])
def test_a_compiled_function_runs_as_written_and_stays_compiled(mode):
    compiled_runs = []

    def backend(graph, _):
        return lambda *args: compiled_runs.append(1) or graph(*args)

    class Model(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

        forward = torch.compile(forward, backend=backend)

    model, x = Model(4, 5), torch.ones(2, 4)
    model(x)
    assert d2flops.analyze(model, x, mode=mode).macs == 40 and len(compiled_runs) == 1
    model(x)
    assert len(compiled_runs) == 2
