"""Saying what a model takes with `inputs=`, and what a report says where that was guessed."""

import pytest
import torch
from counting_cases import Net
from helpers import TINY, small_torchvision_mask_rcnn, tiny_macs, torch_macs, write_coco
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import d2flops
from d2flops.families.inputs import InputSpec

SHAPE = (8, 10)


def count(model, *inputs, **settings):
    return d2flops.count(d2flops.Model(model, inputs=inputs), **{"shape": SHAPE} | settings)


def notes(report):
    return " ".join(report.to_dict()["notes"])


class Fusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.colour, self.heat = nn.Conv2d(3, 4, 1), nn.Conv2d(1, 4, 7, padding=3)

    def forward(self, rgb, thermal=None, targets=None, return_features=None, size: int = None):
        return self.colour(rgb) + (0 if thermal is None else self.heat(thermal))


@pytest.mark.parametrize("mode", ["capacity", "measured"])
@pytest.mark.parametrize(
    "inputs",
    [["1x3xHxW", "1x1xHxW"], ["thermal=1x1xHxW"], ["thermal=1X1×hXw", "rgb=1x3xHxW:float32"]],
)
def test_a_second_camera(inputs, mode):
    report = count(Fusion(), *inputs, mode=mode)
    assert (report.macs.mean, notes(report)) == (80 * 4 * (3 + 49), "")
    assert "1x1xHxW" in report.to_dict()["method"]["inputs"]


def test_an_argument_that_was_left_out_is_named_with_the_flag():
    assert "optional thermal. " in notes(count(Fusion()))
    assert "--input thermal=" in notes(count(Fusion()))


def test_every_command_takes_them():
    model = d2flops.Model(Fusion(), inputs=["thermal=1x1xHxW"])
    assert d2flops.diagnose_parameters(model, shape=SHAPE).breaks_ddp == []
    with_heat, without = (
        d2flops.fit(one, shape=SHAPE, gpu_memory="1GiB", batch_size=2).to_dict()["split"]
        for one in (model, Fusion())
    )
    assert with_heat["gradients"] - without["gradients"] == 4 * (4 * 49 + 4)


def test_tokens_need_no_images(tmp_path):
    model = d2flops.Model(nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 2)), inputs=["1x7:int64"])
    report = d2flops.count(model)
    assert (report.macs.mean, report.num_samples) == (7 * 12, 1)
    assert "data" not in report.to_dict()["method"] and not notes(report)
    assert d2flops.count(model, batch_size=3).macs.mean == 3 * 7 * 12
    assert "size" not in d2flops.fit(model, gpu_memory="1MiB", batch_size=2).to_dict()["method"]
    with pytest.raises(d2flops.Error, match="`data=` has no effect"):
        d2flops.count(model, write_coco(tmp_path))


def test_an_image_of_a_fixed_size_takes_no_other_shape():
    assert count(TINY, "1x3x8x10").macs.mean == tiny_macs(8, 10)
    with pytest.raises(d2flops.Error, match="`shape=` has no effect"):
        count(TINY, "1x3x4x4")


def test_torchvisions_video_models_are_pointed_to():
    with pytest.raises(d2flops.Error, match=r"as torchvision\.models\.video\.resnet:r3d_18"):
        d2flops.count("torchvision:r3d_18")


def test_an_optional_image_is_given_only_if_it_is_named():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.see, self.read = nn.Conv2d(3, 4, 1), nn.Linear(5, 2)

        def forward(self, image=None, *, text=None):
            return None if image is None else self.see(image), self.read(text)

    assert count(Towers(), "text=1x5").macs.mean == 10
    assert count(Towers(), "text=1x5", "1x3xHxW").macs.mean == 10 + 80 * 12


def test_the_first_dimension_is_the_batch():
    report = count(TINY, "2x3xHxW")
    assert (report.macs.mean, report.to_dict()["batch_size"]) == (2 * tiny_macs(*SHAPE), 2)
    assert count(Fusion(), "thermal=1x1xHxW", batch_size=3).macs.mean == 3 * 80 * 4 * 52
    with pytest.raises(d2flops.Error, match="a batch already"):
        count(TINY, "2x3xHxW", batch_size=2)


def test_a_mask_is_pixels():
    model = Net(lambda m, x, mask: m.head(x.permute(0, 2, 3, 1)[~mask]), head=nn.Linear(3, 2))
    inputs = ("1x3xHxW", "1xHxW:bool")
    assert count(model, *inputs).value_dependent_macs.mean == 80 * 6
    assert 0 < count(model, *inputs, mode="measured").value_dependent_macs.mean < 80 * 6


@given(st.permutations([3, "H", "W", 5]), st.sampled_from([1, 2]))
def test_the_image_fills_any_layout(sizes, batch):
    image = torch.rand(3, 4, 6)
    tensor = InputSpec("", (batch, *sizes)).tensor(image, torch.float32)
    in_order = tensor.movedim([1 + sizes.index(size) for size in (3, "H", "W")], [2, 3, 4])
    assert torch.equal(in_order, image.expand(batch, 5, 3, 4, 6))


def test_a_library_s_detector_gets_its_own_form_and_targets():
    model = small_torchvision_mask_rcnn()
    for training in (False, True):
        usual = d2flops.count(model, shape=(64, 64), training=training).macs
        assert count(model, "1x3xHxW", shape=(64, 64), training=training).macs == usual
        assert count(model, "images=1x3xHxW", shape=(64, 64), training=training).macs == usual


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (["3,224,224"], "as in 1x4xHxW"),
        (["1x0xHxW"], "as in 1x4xHxW"),
        (["=1x3"], "as in 1x4xHxW"),
        (["HxWx3"], "batch first"),
        (["3xHxW"], "batch first: 1x3xHxW"),
        (["1x3xH"], "once each"),
        (["1x3xHxW:real"], "'real'"),
        (["depth=1x1xHxW"], "'depth'"),
        (["1x3xHxW", "rgb=1x3xHxW"], "multiple values"),
        (["thermal=1x2", "thermal=1x2"], "twice"),
        (["1x2"] * 6, "too many"),
    ],
)
def test_an_error_shows_the_signature(inputs, cause):
    with pytest.raises(d2flops.Error, match=r"forward\(rgb, thermal=None") as raised:
        count(Fusion(), *inputs)
    assert cause in str(raised.value)


def test_on_the_command_line(cli):
    assert cli("analyze", TINY, "--input=1x3xHx").is_refusal("--input has", "forward(input)")
    assert cli("analyze", TINY, "--input=1x5xHxW").is_refusal("forward(input)", "--input")
    assert cli("analyze", TINY, "--input=1x99999x99999").is_refusal("elements")
    assert cli("analyze", TINY, "--input=1x3", "--mapper=a:b").is_refusal("--input and --mapper")


# ---- guesses


@pytest.mark.parametrize("mode", ["capacity", "measured"])
@pytest.mark.parametrize(
    ("build", "channels"),
    [
        (lambda: nn.Conv2d(1, 4, 3), 1),
        (lambda: Net(lambda m, x: m.a(x - torch.zeros(5, 1, 1)), a=nn.Conv2d(5, 4, 3)), 5),
        (lambda: Net(lambda m, x: m.a(m.b(x)), a=nn.Conv2d(8, 2, 1), b=nn.Conv2d(4, 8, 1)), 4),
        (lambda: Net(lambda m, x: m.a(m.b(x)), a=nn.Conv2d(8, 2, 1), b=nn.Conv2d(3, 8, 1)), 3),
        (lambda: nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(12, 4, 1)), 3),
        (lambda: nn.Conv2d(3, 3, 3, groups=3), 3),
    ],
)
def test_the_channels_are_those_that_the_first_convolution_takes(build, channels, mode):
    report = count(model := build(), mode=mode)
    assert report.macs.mean == torch_macs(model, torch.rand(1, channels, *SHAPE))
    assert ("as the model shows" in str(report)) == (channels != 3)


def test_a_grey_timm_model():
    grey, colour = (
        d2flops.count(d2flops.Model("timm:resnet18", overrides={"in_chans": n}), shape=(32, 32))
        for n in (1, 3)
    )
    assert grey.macs.mean == colour.macs.mean - 2 * 49 * 64 * 16 * 16


class Video(nn.Module):
    """Takes clips as Mask2Former's video model does."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)

    def forward(self, batched_inputs):
        frames = [one - torch.zeros(3, 1, 1) for clip in batched_inputs for one in clip["image"]]
        features = self.conv(torch.stack(frames))
        if not self.training:
            return features
        ids = [one.gt_ids for clip in batched_inputs for one in clip["instances"]]
        return {"loss": features.mean() * torch.stack(ids).sum()}


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(Video, marks=pytest.mark.detectron2),
        lambda: nn.Conv3d(1, 4, 1),
        lambda: Net(
            lambda m, x: [m.conv(x[:, t] - torch.zeros(3, 1, 1)) for t in range(x.shape[1])],
            conv=nn.Conv2d(3, 4, 1),
        ),
    ],
)
def test_channels_that_were_taken_for_frames(build):
    assert "--input 1x2x3xHxW" in notes(count(build()))
    assert "frames" not in notes(count(TINY)) + notes(count(TINY, batch_size=3))


@pytest.mark.detectron2
def test_a_clip_for_a_detectron2_model():
    report = count(Video(), "1x3x3xHxW")
    assert (report.macs.mean, notes(report)) == (3 * 80 * 12, "")
    clips = d2flops.Model(Video(), inputs=["image=1x2x3xHxW"])
    assert d2flops.diagnose_parameters(clips, shape=(32, 32)).reasons == {}
    with pytest.raises(d2flops.Error, match="by their keys"):
        count(Video(), "1x3xHxW", "1x1xHxW")
