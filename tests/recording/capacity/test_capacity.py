"""Capacity mode: filters, made-up values and caches."""

import functools
import gc
import inspect
import mmap
import sys
from pathlib import Path

import pytest
import torch
import torchvision
import torchvision.tv_tensors
from counting_cases import Net, conv, lin
from helpers import detectron2_model, image_inputs, python, small_torchvision_mask_rcnn, torch_macs
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import d2flops


def at_capacity(model, inputs):
    return d2flops.analyze(model, inputs, mode="capacity")


def branches(report):
    return report.to_dict()["unknown_branches"]


def with_head(select):
    """Ten rows of features, and a head of 20 MACs a row on those selected."""
    return Net(lambda m, x: m.head(select(m.body(x))), body=lin(3, 4), head=lin(4, 5)), torch.randn(
        10, 3
    )


def flags(x, k):
    return torch.zeros(10, dtype=torch.bool).scatter_(0, x[:, 0].topk(k).indices, True)


def write_then_filter(x):
    keep = torch.zeros(10, dtype=torch.bool)
    keep[2:][x[2:, 0].topk(3).indices] = True
    return x[keep]


@pytest.mark.parametrize(
    ("select", "rows"),
    [
        (lambda x: x[x[:, 0] > 9], 10),
        (lambda x: x[~(x[:, 0] < 9)], 10),
        (lambda x: x[torch.where(x[:, 0] > 9)[0][:6]], 6),
        (lambda x: x.masked_select(x[:, :1] > 9).view(-1, 4), 10),
        (lambda x: x[torchvision.ops.nms(x, x[:, 0], 0.1)[:7]], 7),
        (lambda x: x[torchvision.ops.batched_nms(x, x[:, 0], x.argmax(1), 0.1)], 10),
        (lambda x: x[: int((x[:, 0] > 9).sum())], 10),
        (lambda x: x[(x[:, 0] > 9) & (torch.arange(10) < 4)], 4),
        (lambda x: x[torch.arange(10) < 3], 3),
        (lambda x: x[torch.unique(x.argmax(1))], 10),
        (lambda x: x[torch.ones_like(x)[:, 0].cumsum(0) < 3], 2),
        (lambda x: x[x.new_zeros(10) > 0], 0),
        (lambda x: x[x[:, 0].argmax()][None], 1),
        (lambda x: torch.add(x, 1, out=torch.empty(0)), 10),
        (write_then_filter, 10),
        (lambda x: x[flags(x, 3)], 3),
        (lambda x: x[flags(x, 3) | flags(x, 4)], 7),
        (lambda x: x[~flags(x, 3)], 10),
        (lambda x: x[: int(flags(x, 3).sum())], 3),
    ],
)
def test_filters_keep_all_that_they_may(select, rows):
    assert at_capacity(*with_head(select)).total(module="head") == 20 * rows


def test_the_fixed_part_is_separate():
    report = at_capacity(*with_head(lambda x: x[x[:, 0] > 0]))
    assert (report.macs - report.value_dependent_macs, report.value_dependent_macs) == (120, 200)
    assert not branches(report)


@pytest.mark.parametrize(
    "is_confident",
    [
        lambda x: x.max() > 0.9,
        lambda x: (x > 0.9).any(),
        lambda x: x.mean().item() > 0.9,
        lambda x: float(x.mean()) < 50,
        lambda x: (x > 0).sum().item() > 3,
        lambda x: x.tolist()[0][0] > 0.5,
        lambda x: x.numpy().mean() > 0.5,
    ],
)
def test_an_early_exit_is_named(is_confident):
    def forward(m, x):
        x = m.body(x)
        return x if is_confident(x) else m.head(x)

    report = at_capacity(Net(forward, body=lin(3, 4), head=lin(4, 5)), torch.randn(10, 3))
    assert len(branches(report)) == 1 and "test_capacity.py:" in branches(report)[0]
    assert "not an upper bound" in str(report)


def two_exits(m, x):
    if x[:, 0].max() < 0.1:
        return x
    if x[:, 1].max() < 0.1:
        return x
    return m.head(x)


def fallback(m, x):
    return m.head(x) if len(x[x[:, 0] > 0]) == 0 else x


def on_the_rest(m, x):
    return m.head(x[len(x[x[:, 0] > 0]) :])


def repeated(m, x):
    return m.head(x.repeat_interleave(x[:, 0].abs().long(), 0))


@pytest.mark.parametrize("forward", [two_exits, fallback, on_the_rest, repeated])
def test_work_that_capacity_misses_is_named(forward):
    report = at_capacity(Net(forward, head=lin(4, 5)), torch.randn(10, 4))
    assert "test_capacity.py:" in branches(report)[0]


def test_random_branches_are_drawn_for_each_sample():
    model = Net(lambda m, x: m.fc(x) if torch.rand(()) < 0.5 else x, fc=lin(4, 5))
    samples = [torch.ones(1, 4)] * 20
    measured, capacity = (
        d2flops.analyze_dataset(model, samples, mode=m) for m in ("measured", "capacity")
    )
    assert capacity.macs == measured.macs and capacity.macs.std > 0


def test_checks_that_only_raise_are_not_branches():
    def select(x):
        assert (x < 1e9).all()
        if (x > 1e9).any() or torch.isnan(x).any() or not torch.isfinite(x).all():
            raise ValueError("diverged")
        return x

    report = at_capacity(*with_head(select))
    assert (report.macs, branches(report)) == (320, [])


def test_an_endless_loop_is_named():
    def forward(m, x):
        while x.abs().max() > 0.1:
            x = m.step(x)
        return x

    line = inspect.getsourcelines(forward)[1] + 1
    with pytest.raises(d2flops.Error, match=rf"test_capacity.py:{line}.*measured"):
        at_capacity(Net(forward, step=lin(3, 3)), torch.randn(2, 3))


def test_an_endless_while_without_counted_work_is_stopped_early():
    steps = []

    def forward(m, x):
        while x.max() > 0.1:
            steps.append(1)

    with pytest.raises(d2flops.Error, match="this loop ends on a value"):
        at_capacity(Net(forward), torch.ones(2, 3))
    assert len(steps) < 5_000  # other loops get 100,000 reads


def test_a_failure_on_a_made_up_value_is_named():
    model, x = with_head(lambda x: x[: {5: 1}[int(x.sum())]])
    with pytest.raises(d2flops.Error, match=r"test_capacity.py:\d+.*KeyError.*measured"):
        at_capacity(model, x)


def test_a_wrong_input_fails_as_it_would_for_real():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        at_capacity(lin(3, 4), torch.ones(2, 5))


def test_sizes_and_padding_masks_are_real():
    class Padded(nn.Linear):
        def forward(self, x, image_size, mask):
            return super().forward(x[mask][: int(image_size[0])])

    inputs = (torch.randn(10, 3), torch.tensor([4.0, 9.0]), torch.arange(10) < 6)
    report = at_capacity(Padded(3, 5), inputs)
    assert (report.macs, report.value_dependent_macs) == (4 * 15, 0)


@pytest.mark.parametrize("mode", ["measured", "capacity"])
def test_inputs_keep_their_class_and_attributes(mode):
    def forward(m, image, boxes):
        assert type(image) is torchvision.tv_tensors.Image
        return m.conv(image[:, : image.rows, : boxes.canvas_size[1]])

    image = torchvision.tv_tensors.Image(torch.rand(3, 8, 8))
    image.rows = 2
    boxes = torchvision.tv_tensors.BoundingBoxes(
        torch.ones(1, 4), format="XYXY", canvas_size=(8, 5)
    )
    assert d2flops.analyze(Net(forward, conv=conv(3, 1, 1)), (image, boxes), mode=mode).macs == 30


def test_quantization_aware_training():
    quantization = torch.ao.quantization
    model = nn.Sequential(quantization.QuantStub(), nn.Conv2d(3, 8, 3))
    model.qconfig = quantization.get_default_qat_qconfig()
    assert at_capacity(quantization.prepare_qat(model), torch.rand(1, 3, 8, 8)).macs == 8 * 36 * 27


def test_pixels_that_arrive_through_numpy_are_unknown_too():
    model, x = with_head(lambda x: x[x[:, 0] > 99])
    wrapped = Net(lambda m, array: m.inner(torch.from_numpy(array)), inner=model)
    assert at_capacity(wrapped, x.numpy()).macs == 320


def test_pixels_from_numpy_are_unknown_after_a_product_without_weights():
    def forward(m, array):
        x = torch.from_numpy(array)
        return m.head(x[(x @ x.T)[0] > 99])

    assert at_capacity(Net(forward, head=lin(3, 5)), torch.rand(10, 3).numpy()).macs == 300 + 150


def test_no_memory_is_uninitialised():
    seen = []
    model, x = with_head(
        lambda x: (seen.extend([torch.empty(999).tolist(), x.numpy().tolist()]), x)[1]
    )
    [torch.full((999,), 7.0) for _ in range(9)]  # garbage for the allocator to hand out
    at_capacity(model, x)
    assert seen[:2] == [[0] * 999, [[1] * 4] * 10]


GLOBAL_CACHE, GLOBAL_LIST = {}, []


@functools.lru_cache
def boxed(size):
    return []


class Caching(nn.Linear):
    shared = {}

    def forward(self, x):
        y = super().forward(x)
        self.own = getattr(self, "own", y)
        boxed(len(x)).append(y)
        GLOBAL_LIST.append(y)
        return (
            self.own
            + self.shared.setdefault(0, y)
            + GLOBAL_CACHE.setdefault(0, y)
            + boxed(len(x))[0]
            + GLOBAL_LIST[0]
        )


def test_nothing_unknown_stays_in_a_cache():
    model, x = Caching(3, 4), torch.randn(2, 3)
    (note,) = at_capacity(model, x).to_dict()["notes"]
    assert "changed its state, in own" in note
    assert torch.allclose(model(x), 5 * nn.Linear.forward(model, x))


def test_a_tensor_overwritten_with_unknown_values_is_real_for_the_next_sample():
    def forward(m, x):
        y = m.head(x[m.flags > 0])
        m.flags.copy_(x[:, 0])
        return y

    model = Net(forward, head=lin(3, 5), flags=(torch.arange(20) < 2).float())
    samples = [torch.rand(20, 3), torch.rand(20, 3, requires_grad=True)]
    assert d2flops.analyze_dataset(model, samples, mode="capacity").macs.max == 2 * 15


def test_an_unknown_tensor_that_cannot_be_recalled_is_reported():
    model, kept = lin(3, 4), []
    model.register_forward_hook(lambda *call: kept.append(call[2]))
    assert "discard them" in str(at_capacity(model, torch.randn(2, 3)))


def test_each_distinct_size_is_counted_once():
    runs = []
    model = Net(lambda m, batch: (runs.append(1), m.conv(batch[0]["image"]))[1], conv=conv(3, 1, 1))
    samples = [
        [{"image": torch.rand(3, 2, n), "file_name": str(index)}]
        for index, n in enumerate([2, 3, 2, 2, 3])
    ]
    assert d2flops.analyze_dataset(model, samples, mode="capacity").macs.mean == 6 * 12 / 5
    assert len(runs) == 2


class Block(nn.Module):
    """Its cost also depends on state that is not among its arguments."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(lin(4, 4), nn.Tanh()) for _ in range(4)))
        self.rows = 1

    def forward(self, x, repeats=1):
        self.last = x = self.layers(x[: self.rows])
        return self.layers(x.repeat(repeats, 1))


@given(
    st.lists(
        st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 99)), min_size=5, max_size=12
    )
)
def test_a_block_costs_what_its_state_says_each_time(settings):
    def forward(m, x, rows, repeats):
        m.block.rows = rows
        return m.block(x[:3], repeats), m.block.layers(m.block.last)

    model = Net(forward, block=Block())
    samples = [(torch.ones(3 + extra, 4), rows, repeats) for rows, repeats, extra in settings]
    report = d2flops.analyze_dataset(model, samples, mode="capacity")
    assert report.macs.mean == pytest.approx(
        sum(64 * r * (2 + n) for r, n, _ in settings) / len(settings)
    )


CONTEXT = {"rows": 0}


class ReadsAGlobal(Block):
    def forward(self, x):
        return self.layers(x[: CONTEXT["rows"]])


def test_a_block_may_read_a_global():
    def forward(m, x):
        CONTEXT["rows"] = 1 + (len(x) > 7)
        return m.block(x[:2])

    samples = [torch.ones(rows, 4) for rows in range(2, 10)]
    report = d2flops.analyze_dataset(Net(forward, block=ReadsAGlobal()), samples, mode="capacity")
    assert (report.macs.min, report.macs.max) == (64, 128)


def test_a_torchvision_two_stage_model_costs_what_a_run_with_open_filters_does():
    model = small_torchvision_mask_rcnn(
        rpn_post_nms_top_n_test=20,
        box_detections_per_img=6,
        rpn_nms_thresh=1,
        box_nms_thresh=1,
        box_score_thresh=0,
    ).eval()
    images = [torch.rand(3, 64, 80)]
    expected = torch_macs(model, images)
    model.roi_heads.score_thresh = 0.999
    assert d2flops.analyze(model, images).macs < at_capacity(model, images).macs == expected


@pytest.mark.detectron2
def test_a_detectron2_two_stage_model_costs_what_a_run_with_open_filters_does():
    opened = detectron2_model(
        "mask_rcnn_small.yaml",
        MODEL__RPN__NMS_THRESH=1,
        MODEL__ROI_HEADS__NMS_THRESH_TEST=1,
        MODEL__ROI_HEADS__SCORE_THRESH_TEST=-1,
    )
    model, sizes = detectron2_model("mask_rcnn_small.yaml"), [(96, 100 + 7 * n) for n in range(9)]
    samples = [image_inputs(*size) for size in sizes]
    report = d2flops.analyze_dataset(model, samples, mode="capacity")
    assert report.macs.mean == pytest.approx(
        sum(torch_macs(opened, s) for s in samples) / 9, abs=0.1
    )
    assert report.to_dict()["boxes"]["roi_heads.mask_head"]["mean"] == 20


@pytest.mark.detectron2
def test_real_outputs_are_the_same_afterwards():
    model = detectron2_model("mask_rcnn_small.yaml", MODEL__ROI_HEADS__SCORE_THRESH_TEST=-1)
    inputs = image_inputs(96, 128)
    before = d2flops.flatten_to_tuple(model(inputs))[0]
    at_capacity(model, inputs)
    assert all(tensor.numel() for tensor in before)
    assert all(map(torch.equal, before, d2flops.flatten_to_tuple(model(inputs))[0]))


@pytest.mark.detectron2
@pytest.mark.parametrize("training", [False, True])
def test_modulated_deformable_convolution_needs_no_gpu(training):
    from detectron2.layers import ModulatedDeformConv

    inputs = (torch.ones(1, 8, 6, 7), torch.ones(1, 18, 6, 7), torch.ones(1, 9, 6, 7))
    report = d2flops.analyze(
        ModulatedDeformConv(8, 4, 3, padding=1), inputs, mode="capacity", training=training
    )
    assert (report.macs, report.uncounted) == (4 * 42 * 8 * 9 * (1 + training), {})


@pytest.mark.detectron2
def test_rotated_boxes():
    pairs = {
        "MODEL.MASK_ON": False,
        "MODEL.PROPOSAL_GENERATOR.NAME": "RRPN",
        "MODEL.ANCHOR_GENERATOR.NAME": "RotatedAnchorGenerator",
        "MODEL.RPN.BBOX_REG_WEIGHTS": (1,) * 5,
        "MODEL.ROI_HEADS.NAME": "RROIHeads",
        "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignRotated",
        "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS": (1,) * 5,
    }
    model, inputs = detectron2_model("mask_rcnn_small.yaml", **pairs), image_inputs(96, 128)
    report, measured = at_capacity(model, inputs), d2flops.analyze(model, inputs)
    assert report.value_dependent_macs == 100 * (32 * 49 * 128 + 128 * 128 + 128 * (4 + 3 * 5))
    assert (
        report.macs - report.value_dependent_macs == measured.macs - measured.value_dependent_macs
    )
    assert not report.uncounted and not measured.uncounted


@pytest.mark.detectron2
def test_a_huge_image_needs_little_memory():
    script = """
import re, torch, d2flops, helpers
model = helpers.detectron2_model("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x")
d2flops.analyze(model, helpers.image_inputs(4000, 6000), mode="capacity")
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    done = python("-c", script, cwd=inspect.getfile(python).rpartition("/")[0])
    assert int(done.stdout.split()[-1]) < 2e6, done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_count_gives_its_address_space_back_without_the_garbage_collector():
    """Each count maps 64 MiB of zeros, which in a long table would add up past `ulimit -v`."""

    def mapped_after(counts):
        for _ in range(counts):
            d2flops.count(nn.Conv2d(3, 1, 1), shape=(2, 2))
        return int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE

    gc.disable()
    try:
        before = mapped_after(1)
        assert mapped_after(20) - before < 4 * (64 << 20)
    finally:
        gc.enable()
