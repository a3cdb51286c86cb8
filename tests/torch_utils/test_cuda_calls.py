"""Models that were written for a GPU, counted on the CPU."""

import pytest
import torch
from counting_cases import Net
from helpers import TINY, python
from torch import nn
from torch.cuda import Event

import d2flops
from d2flops.torch_utils.absent_cuda import cuda_substitutes
from d2flops.torch_utils.devices import cuda_settings


def timed_on_a_stream():
    start, stream = Event(enable_timing=True), torch.cuda.Stream()
    start.record()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        (ones := torch.ones(5, 4).pin_memory()).record_stream(stream)
    assert start.elapsed_time(stream.record_event()) > 0 == torch.cuda.max_memory_allocated()
    return ones


ASKS_FOR_A_GPU = {
    "events and streams": timed_on_a_stream,
    "a tensor type": lambda: torch.cuda.FloatTensor(5, 4).fill_(1).type(torch.cuda.FloatTensor),
    "a type's name": lambda: torch.ones(5, 4).type("torch.cuda.FloatTensor"),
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


@pytest.fixture
def beside_a_gpu(monkeypatch):
    """Torch reports a GPU. Returns a list that gets an item for each call that would start CUDA."""
    calls = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: calls.append("is_available") or True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: calls.append("current_device") or 0)
    return calls


def test_beside_a_gpu_capacity_mode_leaves_cuda_alone(beside_a_gpu, tmp_path):
    """A worker that is forked once CUDA has started could not use it."""
    (tmp_path / "at_import.py").write_text(
        "import torch\n"
        "MEAN = torch.zeros(3, 1, 1).cuda()\n"
        "class Net(torch.nn.Conv2d):\n"
        "    def forward(self, x):\n"
        "        device = torch.cuda.current_device() if torch.cuda.is_available() else 'cpu'\n"
        "        return super().forward(x - MEAN.to(device))\n"
        "def net(): return Net(3, 4, 1)\n"
    )
    report = d2flops.count(f"{tmp_path}/at_import.py:net", shape=(5, 6))
    assert report.macs.mean == 3 * 4 * 30 and beside_a_gpu == []


def test_the_switches_that_a_gpus_latency_states():
    """They belong to the process, so they are changed in another."""
    expected = {"tf32_matmul": False, "tf32_convolution": True, "cudnn_benchmark": False}
    assert cuda_settings() == expected  # torch's defaults
    done = python(
        "-c",
        "from torch.backends import cuda, cudnn\n"
        "from d2flops.torch_utils.devices import cuda_settings\n"
        "cuda.matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark = True, False, True\n"
        "print(cuda_settings())",
    )
    assert done.stdout.strip() == str({key: not is_on for key, is_on in expected.items()})


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_user_is_not_told_that_there_is_a_gpu(cli):
    assert cli("analyze", TINY, "--shape=4x4", "--device=cuda").is_refusal("Cannot use the device")
    d2flops.analyze(model_with(ASKS_FOR_A_GPU["cuda"]), torch.ones(5, 4))
    for asks in ASKS_FOR_A_GPU.values():
        with pytest.raises((AssertionError, RuntimeError, TypeError)):
            asks()


def test_a_tensor_type_that_a_library_imports_and_keeps():
    with cuda_substitutes():
        kept = torch.cuda.BoolTensor  # mmengine makes a Union of it and the CPU's type
        assert kept is not torch.BoolTensor and isinstance(kept([True]), kept)
    assert not isinstance(torch.tensor([True]), kept) and kept.is_cuda
