"""Counting on a GPU. test_fake_accelerator.py runs these again on a fake one."""

import copy
import functools

import pytest
import torch
from counting_cases import CASES, Net
from helpers import (
    CONFIGS,
    SUPPORT,
    TINY,
    detectron2_model,
    image_inputs,
    small_torchvision_mask_rcnn,
    tiny_macs,
    training_inputs,
    write_coco,
)
from torch import nn

import d2flops
from d2flops.torch_utils.objects import map_tensors

MODES = ["measured", "capacity"]
CPU_ONLY = {"lstm_packed", "io_numpy_input", "data_numpy_round_trip", "quantized_dynamic_linear"}


@pytest.fixture
def device(pytestconfig):
    """The last GPU, which is not the current one if there are two."""
    if pytestconfig.getoption("--fake-accelerator"):
        return torch.device("fakedevice", 1)
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda", torch.cuda.device_count() - 1)


def current(device):
    return getattr(torch, device.type).current_device()


def moved(inputs, device):
    return map_tensors(inputs, lambda tensor, _: tensor.to(device))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", sorted(CASES.keys() - CPU_ONLY - {"data_boolean_mask"}))
def test_known_costs(device, name, mode):
    model, args, macs = CASES[name]()
    report = d2flops.analyze(model.to(device), moved(args, device), mode=mode)
    assert (report.macs, report.uncounted) == (macs, {})


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "name",
    [
        TINY,
        "timm:resnet10t",
        "torchvision:squeezenet1_1",
        pytest.param(str(CONFIGS / "retinanet_small.yaml"), marks=pytest.mark.detectron2),
        pytest.param(str(CONFIGS / "mask_rcnn_small.py"), marks=pytest.mark.detectron2),
    ],
    ids=lambda name: name.rpartition("/")[2],
)
def test_a_named_model_costs_what_it_does_on_the_cpu(device, name, mode, training):
    count = functools.partial(d2flops.count, name, shape=(64, 96), mode=mode, training=training)
    there, here = count(device=device), count(device="cpu")
    assert f"on {device}" in str(there) and not there.uncounted
    fixed = [report.macs.mean - report.value_dependent_macs.mean for report in (there, here)]
    assert fixed[0] == fixed[1] and (mode == "measured" or there.macs == here.macs)


@pytest.mark.parametrize("mode", MODES)
def test_a_torchvision_detector(device, mode):
    model, images = small_torchvision_mask_rcnn(box_detections_per_img=3), [torch.rand(3, 64, 64)]
    here = d2flops.analyze(model, images, mode=mode)
    there = d2flops.analyze(model.to(device), moved(images, device), mode=mode)
    assert there.macs - there.value_dependent_macs == here.macs - here.value_dependent_macs
    assert there.total(module="roi_heads.mask_head") == here.total(module="roi_heads.mask_head") > 0


def test_the_device_is_current_while_building_and_running(device, cli, tmp_path):
    (tmp_path / "bare.py").write_text(f"""
import torch

class Bare(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 2, 1)
        self.mean = torch.zeros(3, 1, 1, device={device.type!r})

    def forward(self, x):
        return super().forward(x - self.mean + torch.ones(1, device={device.type!r}))
""")
    before = current(device)
    words = (f"{tmp_path / 'bare.py'}:Bare", "--shape=4x4", f"--device={device}", "--format=json")
    assert cli("analyze", *words, "--mode=measured").json["macs"]["mean"] == 16 * 6
    assert cli("unused", *words).status == 0 and current(device) == before


def test_a_device_that_is_not_there(device, cli):
    assert cli("analyze", TINY, f"--device={device.type}:99").is_refusal(":99", "--device cpu")


@pytest.mark.detectron2
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("is_asked_for", [True, False])
def test_a_model_that_stores_its_configs_device(device, cli, tmp_path, mode, is_asked_for):
    config = tmp_path / "stores.yaml"
    wanted = "cpu" if is_asked_for else device
    config.write_text(f"MODEL:\n  META_ARCHITECTURE: StoresDevice\n  DEVICE: {wanted}\n")
    words = [config, f"--setup={SUPPORT / 'user_detectron2.py'}:register", "--shape=8x8"]
    words += [f"--mode={mode}", "--format=json"]
    if is_asked_for:
        words.append(f"--device={device}")
    result = cli("analyze", *words).json
    assert result["macs"]["mean"] == tiny_macs(8, 8)
    ran_on = device if is_asked_for or mode == "measured" else "cpu"
    assert result["method"]["run"].startswith(f"on {ran_on},")


@pytest.mark.detectron2
def test_a_lazy_configs_device_argument(device, cli, tmp_path):
    config = tmp_path / "stores.py"
    config.write_text("""
from detectron2.config import LazyCall
from user_detectron2 import StoresDevice
model = LazyCall(StoresDevice)(device="cpu")
""")
    words = (config, "--shape=8x8", "--mode=measured", f"--device={device}", "--format=json")
    assert cli("analyze", *words).json["macs"]["mean"] == tiny_macs(8, 8)


def test_training_counts_after_autograd_has_started_its_threads(device, cli, tmp_path):
    torch.ones(1, device=device, requires_grad=True).square().sum().backward()
    coco = write_coco(tmp_path, [(height, 5) for height in range(1, 21)], with_files=False)
    words = (TINY, TINY, "--training", f"--data={coco}", "--workers=2", "--format=json")
    reports = cli("compare", *words).json["reports"]
    assert [report["forward_macs"]["mean"] for report in reports] == [tiny_macs(10.5, 5)] * 2


@pytest.mark.parametrize("mode", MODES)
def test_the_model_and_the_generators_are_left_as_they_were(device, mode):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).to(device)
    x, before = torch.rand(3, 4).to(device), copy.deepcopy(model.state_dict())
    torch.manual_seed(0)
    expected = torch.rand(4, device=device)
    torch.manual_seed(0)
    assert d2flops.analyze(model, x, mode=mode, training=True).macs == 2 * 48
    d2flops.diagnose_parameters(model, [x], loss=torch.sum)
    assert torch.equal(torch.rand(4, device=device), expected)
    assert all(map(torch.equal, model.state_dict().values(), before.values()))
    assert all(weight.grad is None and weight.device == device for weight in model.parameters())


def test_a_made_up_index_leaves_the_device_usable(device):
    def forward(m, x):
        labels = m.conv(x).flatten(2).argmax(1)[0].tolist()
        return torch.arange(80, device=device)[labels]

    model = Net(forward, conv=nn.Conv2d(3, 80, 1)).to(device)
    assert d2flops.analyze(model, torch.rand(1, 3, 8, 8).to(device), mode="capacity").macs == 15360
    assert torch.ones(2, device=device).sum().item() == 2


@pytest.mark.detectron2
def test_mask_pasting_is_noted(device):
    model = detectron2_model("mask_rcnn_small.yaml", MODEL__ROI_HEADS__SCORE_THRESH_TEST=0)
    inputs = image_inputs(64, 96)
    here, there = d2flops.analyze(model, inputs), d2flops.analyze(model.to(device), inputs)
    assert "pastes each mask" in str(there) and "pastes each mask" not in str(here)
    assert there.total("fvcore") > here.total("fvcore")
    assert there.total(module="roi_heads.mask_head") == here.total(module="roi_heads.mask_head")


@pytest.mark.detectron2
def test_the_cost_hook_in_a_deterministic_training_job(device):
    from detectron2.engine import SimpleTrainer

    from d2flops.hooks.detectron2 import CostHook

    model, sample = detectron2_model("mask_rcnn_small.yaml").train(), image_inputs(64, 96)
    expected = d2flops.analyze(model, sample, mode="capacity").macs
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.001)
    trainer = SimpleTrainer(model, [training_inputs()], optimizer)
    trainer.register_hooks([CostHook([sample], diagnose=[training_inputs()])])
    torch.use_deterministic_algorithms(True)
    try:
        trainer.train(0, 0)
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    logged = {name: value for name, (value, _) in trainer.storage.latest().items()}
    assert (logged["cost/gmacs"], logged["cost/parameters_breaking_ddp"]) == (expected / 1e9, 0)


@pytest.mark.parametrize("mode", MODES)
def test_memory_is_that_of_the_device(device, mode):
    """The table on the host is left out."""

    class WithATable(nn.Linear):
        def forward(self, x):
            table = torch.ones(1000)
            return super().forward(x), table

    model, inputs = WithATable(8, 16, bias=False).to(device), torch.rand(4, 8).to(device)
    report = d2flops.analyze(model, inputs, mode=mode, memory=True)
    assert report.peak_memory == 4 * (8 * 16 + 4 * 8 + 4 * 16)


@pytest.mark.parametrize("training", [False, True])
def test_latency_on_the_device(device, training):
    asked = {"shape": (64, 64), "batch_size": 2, "memory": True, "latency": True}
    report = d2flops.count(TINY, device=device, training=training, **asked).to_dict()
    assert str(device) in report["method"]["run"] and report["latency"]["median_ms"] > 0
    if device.type == "cuda":
        assert report["latency"]["device"] == torch.cuda.get_device_name(device)
        assert report["latency"]["allocator_peak"] >= report["memory"]["peak"]["max"]
