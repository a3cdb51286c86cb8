"""The kernels, bytes and waits behind `gpu=`, against arithmetic and planted models."""

import pytest
import torch
import torchvision
from counting_cases import Net
from helpers import CONFIGS, TINY, write_coco
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import d2flops

MODES = pytest.mark.parametrize("mode", ["measured", "capacity"])
X = torch.rand(6, 4)
X_BYTES = 4 * 24


def on_a_gpu(model, inputs=X, **settings):
    return d2flops.analyze(model, inputs, gpu="rtx4090", **settings).to_dict()["gpu_time"]


def facts(time):
    return time["kernels"], time["bytes_moved"], sum(sync["count"] for sync in time["syncs"])


@MODES
def test_a_convolution_block(mode):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.Flatten())
    time, out = on_a_gpu(model, torch.rand(2, 3, 10, 10), mode=mode), 2 * 8 * 64
    elements = {"0": 600 + 8 * 27 + 8 + out, "1": 2 * out + 4 * 8, "2": 2 * out}
    by_module = {name: row["bytes_moved"] / 4 for name, row in time["modules"].items()}
    assert by_module == {"": sum(elements.values()), **elements}
    assert (time["kernels"], time["syncs"]) == (3, [])


@given(st.integers(1, 9), st.lists(st.integers(1, 9), min_size=2, max_size=5))
def test_any_chain_of_layers(rows, widths):
    pairs = list(zip(widths, widths[1:], strict=False))
    model = nn.Sequential(*(nn.Sequential(nn.Linear(*pair), nn.GELU()) for pair in pairs))
    elements = sum(rows * i + i * o + o + 3 * rows * o for i, o in pairs)
    time = on_a_gpu(model, torch.rand(rows, widths[0]), mode="capacity")
    assert facts(time) == (2 * len(pairs), 4 * elements, 0)


def assigned(x, index, value):
    x[index] = value


# Each has its kernels, its bytes or None, and its waits.
PLANTED = {
    "views": (lambda x: x.T[1:].unsqueeze(0).expand(3, -1, -1), 0, 0, 0),
    "an empty tensor": (lambda x: (torch.empty_like(x), x[:0] + 1), 0, 0, 0),
    "a broadcast": (lambda x: x + x[0].expand(6, 4), 1, 2 * X_BYTES + 16, 0),
    "zeros": (torch.zeros_like, 1, X_BYTES, 0),
    "a copy": (lambda x: x[:3].copy_(x[3:]), 1, X_BYTES, 0),
    "a gather": (lambda x: x[torch.arange(2, device=x.device)], 2, 16 + 16 + 2 * 32, 0),
    "the host's own tensors": (lambda x: (torch.arange(5) * 2).sum().item(), 0, 0, 0),
    "item": (lambda x: x.sum().item(), 1, X_BYTES + 4, 1),
    "a condition": (lambda x: bool(x[0, 0]), 0, 0, 1),
    "a check for NaN": (lambda x: bool(x.isnan().any()), 2, X_BYTES + 24 + 24 + 1, 1),
    "a loop": (lambda x: [float(row[0]) for row in x], 0, 0, 6),
    "nonzero": (lambda x: x.nonzero(), 1, X_BYTES + 24 * 16, 1),
    "a mask": (lambda x: x[x > -1], 2, None, 1),
    "a number through a mask": (lambda x: assigned(x, x > 0.5, 0), 2, None, 0),
    "where": (lambda x: torch.where(x > 0.5, x, x), 2, None, 0),
    "a list of indices": (lambda x: x[:, [0, 2]], 1, None, 1),
    "nms": (lambda x: torchvision.ops.nms(x, x[:, 0], 1.0), 1, X_BYTES + 24 + 48, 1),
    "a download": (lambda x: (x.cpu() * 2).numpy(), 0, 0, 1),
    "a download and more work": (lambda x: (x.to("cpu"), x * 2), 1, 2 * X_BYTES, 1),
    "a list": (lambda x: x.tolist(), 0, 0, 1),
    "an upload": (lambda x: x + torch.ones(4).to(x.device), 1, 2 * X_BYTES + 16, 1),
    "a tensor from a list": (lambda x: x.new_tensor([1, 2]), 0, 0, 1),
    "a move that does nothing": (lambda x: x.to(x.device).cuda(), 0, 0, 0),
    "one_hot": (lambda x: functional.one_hot(x.argmax(1), 4), 2, X_BYTES + 2 * 48 + 192, 0),
    "an inverse": (lambda x: torch.linalg.inv(x[:4]), 1, None, 1),
    "synchronize": (lambda x: torch.cuda.synchronize(), 0, 0, 1),
    "the branch for a GPU": (lambda x: x if x.device.type == "cuda" else x.tolist(), 0, 0, 0),
}


@MODES
@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_model(name, mode):
    function, kernels, moved, waits = PLANTED[name]
    found = facts(on_a_gpu(Net(lambda _, x: function(x)), mode=mode))
    assert found == (kernels, found[1] if moved is None else moved, waits)


class Head(nn.Module):
    def forward(self, x):
        for row in x[:3]:
            row.max().item()
        return x[x > 0.5]


def test_each_wait_has_its_line_and_module():
    time = on_a_gpu(nn.Sequential(nn.Linear(4, 4), Head()))
    first = Head.forward.__code__.co_firstlineno
    assert [(sync["line"], sync["count"]) for sync in time["syncs"]] == [
        (f"{__file__}:{first + 2}", 3),
        (f"{__file__}:{first + 3}", 1),
    ]
    assert [time["modules"][name]["waits"] for name in ("", "0", "1")] == [4, 0, 4]


@pytest.mark.parametrize("training", [False, True])
def test_a_shared_activation_layer_counts_in_its_callers(training):
    act = nn.SiLU()
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4, False), act) for _ in range(3)))
    modules = on_a_gpu(model, X.clone().requires_grad_(), training=training)["modules"]
    assert [modules[name]["kernels"] for name in "012"] == [5 if training else 2] * 3


@MODES
@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_is_one_call_each_way(cls, mode):
    model = Net(lambda m, x: m.rnn(x)[0], rnn=cls(4, 4, 2, batch_first=True))
    short, long = (on_a_gpu(model, torch.rand(1, steps, 4), mode=mode) for steps in (2, 40))
    assert short["kernels"] == long["kernels"] <= 3 and long["ms"] > 2 * short["ms"]
    assert on_a_gpu(model, torch.rand(1, 8, 4), mode=mode, training=True)["kernels"] < 8


def test_a_traced_model_takes_as_long_and_a_large_copy_longer():
    model, image = nn.Conv2d(64, 64, 3, bias=False), torch.rand(4, 64, 256, 256)
    eager = on_a_gpu(model, image, mode="capacity")["ms"]
    traced = torch.jit.trace(model, image[:1, :, :3, :3])
    assert on_a_gpu(traced, image, mode="capacity")["ms"] == pytest.approx(eager, rel=0.05)
    assert on_a_gpu(Net(lambda _, x: x.cpu()), image)["ms"] > image.nbytes / 64e6  # PCIe 5


def test_a_quantized_model_is_refused():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))
    with pytest.raises(d2flops.Error, match="quantized operators do not run on a GPU"):
        on_a_gpu(model)


def test_a_branch_for_cuda_that_needs_the_real_thing():
    def forward(_, x):
        assert x.device.type == "cpu"
        return x + 1

    assert facts(on_a_gpu(Net(forward))) == (1, 2 * X_BYTES, 0)


def test_a_cache_is_filled_before_the_kernels_are_listed():
    def forward(m, x):
        if m.anchors is None:
            m.anchors = torch.arange(4.0).to(x.device)
        return x + m.anchors.to(x.device)

    model = Net(forward, anchors=None)
    assert facts(on_a_gpu(model)) == (1, 2 * X_BYTES + 16, 0) and model.anchors is None
    assert on_a_gpu(nn.Sequential(model, nn.Linear(4, 1)), training=True)["syncs"] == []


def test_the_types_and_fused_kernels_are_cudas():
    def forward(m, x):
        y = m.linear(x)
        return functional.scaled_dot_product_attention(y, y, y).exp()

    model = d2flops.Model(Net(forward, linear=nn.Linear(8, 8, False)), inputs=["1x2x5x8"])
    time = d2flops.count(model, precision="fp16", gpu="a100").to_dict()["gpu_time"]
    casts, product = 6 * (80 + 64), 2 * (80 + 64 + 80)
    attention, in_fp32 = 2 * 4 * 80, (2 + 4) * 80 + (4 + 4) * 80
    assert facts(time) == (6, casts + product + attention + in_fp32, 0)


def test_a_layer_under_autocast_is_not_run_for_real():
    def forward(m, x):
        return m.linear(torch.ones(1, 4096).expand(20_000, -1)) + x.sum()

    model = Net(forward, linear=nn.Linear(4096, 4096))  # a CPU would take an hour in fp16
    assert d2flops.count(model, shape=(4, 4), precision="fp16").macs.mean == 20_000 * 4096**2


@MODES
def test_a_backward_pass_belongs_to_its_layers(mode):
    model = nn.Sequential(nn.Linear(4, 5, False), nn.Linear(5, 3, False))
    time = on_a_gpu(model, training=True, mode=mode)
    assert [time["modules"][name]["kernels"] for name in "01"] == [2, 3]


def test_figures_are_means_over_the_samples(tmp_path):
    sizes = [(8, 8), (8, 16), (16, 24)]
    data = write_coco(tmp_path, sizes, with_files=False)
    alone = [d2flops.count(TINY, shape=size, gpu="t4").to_dict()["gpu_time"] for size in sizes]
    together = d2flops.count(TINY, data, gpu="t4", workers=2).to_dict()["gpu_time"]
    for key in ("kernels", "bytes_moved", "ms"):
        assert together[key] == pytest.approx(sum(one[key] for one in alone) / 3)


@pytest.mark.detectron2
def test_a_two_stage_detector_pastes_its_masks_as_a_gpu_does():
    plain = d2flops.count(CONFIGS / "mask_rcnn_small.yaml", shape=(64, 96))
    report = d2flops.count(CONFIGS / "mask_rcnn_small.yaml", shape=(64, 96), gpu="v100")
    syncs = report.to_dict()["gpu_time"]["syncs"]
    assert sum(sync["count"] for sync in syncs if "torchvision.nms" in sync["code"]) == 2
    assert not any("mask_ops" in sync["line"] for sync in syncs)  # a CPU pastes them one by one
    assert report.to_dict() | {"gpu_time": None} == plain.to_dict()
