"""Models that were written for a GPU, counted on the CPU."""

import pytest
import torch
from counting_cases import Net
from helpers import TINY
from torch import nn

import d2flops

ASKS_FOR_A_GPU = {
    "cuda": lambda: torch.ones(5, 4).cuda(),
    "cuda with a number": lambda: torch.ones(5, 4).cuda(torch.cuda.current_device(), True),
    "to": lambda: torch.ones(5, 4).to("cuda:0", torch.float32),
    "to a number": lambda: torch.ones(5, 4).to(0),
    "to by keyword": lambda: torch.ones(5, 4).to(device=torch.device("cuda")),
    "a factory": lambda: torch.full((5, 4), 1.0, device="cuda"),
    "a timer": lambda: torch.cuda.synchronize() or torch.ones(5, 4),
}


def model_with(make):
    def forward(m, x):
        return m.used(x + make()).sum()

    return Net(forward, used=nn.Linear(4, 3), spare=nn.Linear(1, 1))


@pytest.mark.parametrize("how", ASKS_FOR_A_GPU)
def test_every_way_of_counting(how):
    model, x = model_with(ASKS_FOR_A_GPU[how]), torch.ones(5, 4)
    for mode in ("measured", "capacity"):
        assert d2flops.analyze(model, x, mode=mode).macs == 5 * 4 * 3
    assert d2flops.FlopCountAnalysis(model, x).total() == 5 * 4 * 3
    assert d2flops.diagnose_parameters(model, [x]).breaks_ddp == ["spare.weight", "spare.bias"]


def test_a_function_that_builds_its_model_on_a_gpu(cli, tmp_path):
    (tmp_path / "on_gpu.py").write_text(
        "import torch\n"
        "MEAN = torch.zeros(3, 1, 1, device='cuda')\n"
        "def net(): return torch.nn.Conv2d(3, 4, 1, device='cuda').cuda().to('cuda')\n"
    )
    report = cli("analyze", f"{tmp_path}/on_gpu.py:net", "--shape=5x6", "--format=json").json
    assert (report["macs"]["mean"], report["method"]["run"]) == (3 * 4 * 30, "on cpu, seed 0")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_user_is_not_told_that_there_is_a_gpu(cli):
    assert cli("analyze", TINY, "--shape=4x4", "--device=cuda").is_refusal("Cannot use the device")
    d2flops.analyze(model_with(ASKS_FOR_A_GPU["cuda"]), torch.ones(5, 4))
    for asks in ASKS_FOR_A_GPU.values():
        with pytest.raises((AssertionError, RuntimeError)):
            asks()
