"""Counting Ultralytics' models, by name, file and object."""

import copy
import json
import socket
import sys

import numpy as np
import pytest
import torch
from helpers import TINY, photo, python, torch_macs, write_coco
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from yolo_models import BACKBONE, HEADS, YOLO, built, ultralytics, write_model

import d2flops
from d2flops.families.ultralytics.preprocessing import Letterbox

SHAPE = (64, 96)


def by_torch(network, shape=SHAPE, channels=3):
    """PyTorch's counter sees attention only if that is not fused."""
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            return torch_macs(network.eval(), torch.rand(1, channels, *shape))
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def fused(yolo):
    return copy.deepcopy(yolo.model).fuse(verbose=False)


def size_of(network):
    return sum(parameter.numel() for parameter in network.parameters())


@pytest.mark.parametrize(
    "name, macs, parameters",
    [
        ("yolov8n", 4_371_993_600, 3_151_904),
        ("yolo11n", 3_271_251_200, 2_616_248),
        ("yolov10n.yaml", 3_378_720_000, 2_299_264),
        ("rtdetr-l", 52_801_996_800, 32_148_140),
    ],
)
def test_bundled_models_cost_what_pytorchs_counter_says(cli, name, macs, parameters):
    report = cli("analyze", f"ultralytics:{name}", "--shape", "640x640", "--format", "json").json
    assert (report["macs"]["mean"], report["parameters"]["total"]) == (macs, parameters)
    assert list(report["parts"]) == ["backbone", "neck", "head"]
    assert "fused" in report["notes"][0] and not report["uncounted"]
    assert report["versions"]["ultralytics"] == ultralytics.__version__


@pytest.mark.parametrize("kind", HEADS)
def test_each_task_fused_and_unfused(tmp_path, kind):
    path = write_model(tmp_path, kind)
    yolo = built(path)
    for overrides, network in [({}, fused(yolo)), ({"fuse": False}, yolo.model)]:
        for source, mode in [(path, "capacity"), (yolo, "measured")]:
            model = d2flops.Model(source, overrides=overrides)
            report = d2flops.count(model, shape=SHAPE, mode=mode)
            assert (report.macs.mean, report.parameters) == (by_torch(network), size_of(network))
            assert ("Counted unfused" in str(report)) == bool(overrides)


def test_parts_follow_the_yaml(tmp_path):
    parts = d2flops.count(write_model(tmp_path), shape=(64, 64)).to_dict()["parts"]
    # The fused RepC3 has two 1x1 convolutions and one 3x3.
    stem = 32 * 32 * 8 * 27 + 16 * 16 * 8 * 72 + 8 * 8 * 16 * 72
    rest = 8 * 8 * 16 * 16 * (2 + 9) + 4 * 4 * 16 * 144 + 2 * 2 * 32 * 144
    assert (parts["backbone"]["macs"], parts["neck"]["macs"]) == (stem + rest, 2 * 2 * 32 * 32)


def test_the_users_object_is_left_as_it_was(tmp_path):
    yolo = built(write_model(tmp_path, "v10"))
    before, arguments = copy.deepcopy(yolo.model.state_dict()), yolo.model.args
    image = torch.rand(1, 3, *SHAPE)
    assert d2flops.analyze(yolo, image).macs == by_torch(fused(yolo))
    assert d2flops.count(yolo.model, shape=SHAPE).macs.mean == by_torch(fused(yolo))
    for model in (yolo, yolo.model):
        d2flops.count(model, shape=SHAPE, training=True, mode="measured")
        d2flops.diagnose_parameters(model, shape=SHAPE, num_inputs=1)
    after = yolo.model.state_dict()
    assert list(after) == list(before) and all(torch.equal(after[k], before[k]) for k in before)
    assert yolo.model.args is arguments and yolo.model.training and yolo.predictor is None
    assert not hasattr(yolo.model, "criterion")


def test_an_object_takes_what_its_predictor_takes(tmp_path):
    yolo, image = built(write_model(tmp_path)), photo((100, 640))
    image.save(path := tmp_path / "photo.png")
    sources = [path, str(path), image, np.array(image), torch.rand(3, 128, 640)]
    for inputs in [*sources, d2flops.Call(source=path, verbose=False, conf=0.5)]:
        assert d2flops.analyze(yolo, inputs).macs == by_torch(fused(yolo), (128, 640))
    for inputs in (d2flops.Call(path, imgsz=320), [path, path], tmp_path / "missing.png"):
        with pytest.raises(d2flops.Error, match="d2flops.count takes"):
            d2flops.analyze(yolo, inputs)


def test_a_damaged_image_installs_nothing(cli, tmp_path, monkeypatch):
    """Ultralytics has patched Pillow, to fetch a plug-in for any file that it cannot read."""
    monkeypatch.setattr(
        ultralytics.utils.checks, "check_requirements", lambda *a, **_: pytest.fail(f"pip: {a}")
    )
    (folder := tmp_path / "photos").mkdir()
    (folder / "cut.jpg").write_bytes(b"no image")
    assert cli("analyze", write_model(tmp_path), "--data", folder).is_refusal("cut.jpg", "damaged")


def test_a_network_on_the_callers_own_inputs_is_counted_as_it_is(tmp_path):
    network = built(write_model(tmp_path, "v10")).model
    report = d2flops.analyze(network, torch.rand(1, 3, *SHAPE))
    assert report.macs == by_torch(network) and "Counted unfused" in str(report)


@given(
    st.tuples(st.integers(8, 300), st.integers(8, 300)),
    st.sampled_from([(64, 64), (128, 192), (256, 128)]),
    st.sampled_from([32, 64]),
    st.booleans(),
)
def test_letterboxing_is_ultralytics_own(size, frame, stride, rect):
    from ultralytics.data.augment import LetterBox

    image, ours = photo(size), Letterbox(frame, stride, fills_the_frame=not rect)
    theirs = LetterBox(frame, auto=rect, stride=stride)(image=np.array(image))
    assert ours.size(size) == theirs.shape[:2]
    assert torch.allclose(ours.apply(image), torch.from_numpy(theirs).permute(2, 0, 1) / 255)


@pytest.mark.parametrize("kind", ["detect", "rtdetr", "classify"])
@pytest.mark.parametrize("mode", ["capacity", "measured"])
def test_images_reach_the_model_as_from_its_predictor(tmp_path, kind, mode):
    sizes = [(48, 100), (90, 60), (50, 50)]
    path, data = write_model(tmp_path, kind), write_coco(tmp_path / "data", sizes)
    yolo, seen = built(path), []
    yolo.model.transforms = ultralytics.data.augment.classify_transforms(128)  # as a trainer does
    yolo.predict(photo((64, 64)), imgsz=128, verbose=False)
    yolo.predictor.model.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[2:]))
    for size in sizes:
        yolo.predict(photo(size), imgsz=128, verbose=False)
    report = d2flops.count(d2flops.Model(path, overrides={"imgsz": 128}), data, mode=mode)
    assert set(report.to_dict()["input_sizes"]) == {f"{h}x{w}" for h, w in seen}
    assert report.macs.mean == pytest.approx(np.mean([by_torch(fused(yolo), s) for s in seen]))


def test_a_shape_is_padded_to_the_stride(tmp_path):
    path = write_model(tmp_path)
    assert d2flops.count(path, shape=(50, 70)).macs.mean == by_torch(fused(built(path)), (64, 96))


def test_overrides_and_scales(tmp_path, cli):
    scales = {"n": [1, 1, 64], "s": [1, 2, 64]}
    path = write_model(tmp_path, name="yolo11-ours.yaml", scales=scales)
    small = by_torch(fused(YOLO(str(tmp_path / "yolo11s-ours.yaml"))))

    def report(model, *flags):
        return cli("analyze", model, "--shape", "64x96", "--format", "json", *flags).json

    assert report(tmp_path / "yolo11s-ours.yaml")["macs"]["mean"] == small
    assert report(path, "--set", "scale=s")["macs"]["mean"] == small
    assert any("gives no scale" in note for note in report(path)["notes"])
    other = ultralytics.nn.tasks.DetectionModel(str(path), ch=1, nc=3, verbose=False)
    changed = report(path, "--set", "nc=3", "--set", "channels=1", "--mode", "measured")
    assert changed["macs"]["mean"] == by_torch(other.fuse(verbose=False), channels=1)


def test_a_prompt_sets_the_number_of_classes(tmp_path):
    path = write_model(tmp_path, "world")
    yolo = built(path)
    positions = 8 * 12 + 4 * 6 + 2 * 3
    own = d2flops.count(path, shape=SHAPE).macs.mean
    for model in (path, yolo):
        report = d2flops.count(model, shape=SHAPE, prompt=["cat", "dog"])
        assert own - report.macs.mean == (80 - 2) * 512 * positions
        assert (
            d2flops.count(model, shape=SHAPE, prompt="cat", training=True)
            .total("backward_macs")
            .mean
        )
    assert yolo.model.txt_feats.shape[1] == yolo.model.model[-1].nc == 80


# ---- checkpoints


@pytest.fixture
def saved(tmp_path):
    """Ultralytics would take this name for yolov5su.pt, and fetch that."""
    yolo = built(write_model(tmp_path))
    network = copy.deepcopy(yolo.model).half().requires_grad_(False)
    path = tmp_path / "Ann's yolov5s.pt"
    torch.save({"model": None, "ema": network, "train_args": {"imgsz": 96}}, path)
    return path, yolo


def test_a_pickle_needs_trust(saved, cli):
    assert cli("analyze", saved[0]).is_refusal("--trust-checkpoint")
    assert cli("analyze", f"ultralytics:{saved[0]}").is_refusal("--trust-checkpoint")


def test_a_pickle_is_measured_at_the_size_it_was_trained_at(saved, tmp_path):
    path, yolo = saved
    model = d2flops.Model(path, trust_checkpoint=True)
    report = d2flops.count(model, write_coco(tmp_path / "data", [(20, 30)]))
    assert report.to_dict()["mode"] == "measured"
    assert report.macs.mean == by_torch(fused(yolo), (64, 96))
    frozen = d2flops.diagnose_parameters(model, shape=SHAPE, num_inputs=1).to_dict()["reasons"]
    assert [name for name in frozen if frozen[name] == "frozen"] == ["model.7.dfl.conv.weight"]


def test_weights_are_loaded_before_fusing(saved, tmp_path):
    path, yolo = saved
    torch.save(yolo.model.state_dict(), tmp_path / "state.pth")
    keys = len(yolo.model.state_dict())
    for weights in (path, tmp_path / "state.pth"):
        model = d2flops.Model(write_model(tmp_path), weights=weights, trust_checkpoint=True)
        report = d2flops.count(model, shape=SHAPE)
        assert f"{keys} of {keys} keys" in report.to_dict()["method"]["weights"]
        assert report.parameters == size_of(fused(yolo))


# ---- bad input, and the network


def test_refusals(tmp_path, cli):
    def yaml_with(**keys):
        return write_model(tmp_path, **keys)

    (tmp_path / "data.yaml").write_text("train: images\nnames: [cat]\n")
    (tmp_path / "cut.pt").write_bytes(b"PK\x03\x04")
    assert cli("analyze", "ultralytics:yolo11nn-segg").is_refusal("yolo11n-seg")
    assert cli("analyze", "ultralytics:yolo*").is_refusal("no model")
    assert cli("analyze", "yolo11n.pt").is_refusal("no file", "--pretrained")
    assert cli("analyze", f"ultralytics:{tmp_path / 'data.yaml'}").is_refusal("--data")
    assert cli("analyze", f"ultralytics:{tmp_path}/cut.pt", "--trust-checkpoint").is_refusal(
        "cut.pt"
    )
    assert cli("analyze", yaml_with(), "--pretrained").is_refusal("no published weights")
    assert cli("analyze", yaml_with(), "--set", "imgz=320").is_refusal("imgsz")
    assert cli("analyze", yaml_with(), "--set", "imgsz=big").is_refusal("imgsz", "640")
    assert cli("analyze", yaml_with(), "--set", "fuse=no").is_refusal("True or False")
    assert cli("analyze", "ultralytics:yolo11n", "--set", "scale=q").is_refusal("n, s, m, l, x")
    assert cli("analyze", yaml_with(nc="80")).is_refusal("nc is '80'", "number")
    unknown = [[-1, 1, "OurBlock", []], *BACKBONE[1:]]
    assert cli("analyze", yaml_with(backbone=unknown)).is_refusal("OurBlock", "--setup")
    older = {"anchors": 3, "head": [[[3], 1, "Detect", ["nc", "anchors"]]]}
    assert cli("analyze", yaml_with(**older)).is_refusal("YOLOv5")


def test_a_missing_library_says_how_to_get_it(tmp_path):
    script = (
        "import sys; sys.modules['ultralytics'] = None; from d2flops.cli.main import run; run()"
    )
    done = python("-c", script, "analyze", write_model(tmp_path))
    assert done.returncode == 2 and "pip install ultralytics" in done.stderr


# A process that was not told to keep offline, and in which no look-up or connection can start.
WATCHED = """
import json, os, sys
tried = []
def refuse(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect"):
        tried.append(event)
        raise OSError(event)
sys.addaudithook(refuse)
del os.environ["YOLO_OFFLINE"], os.environ["YOLO_AUTOINSTALL"]
import d2flops
d2flops.count(d2flops.Model(sys.argv[1], setup="layers.py"), shape=(32, 32))
utils = sys.modules["ultralytics.utils"]
print(json.dumps([tried, utils.ONLINE, utils.AUTOINSTALL, "YOLO_OFFLINE" in os.environ]))
"""


def watched(folder, model):
    (folder / "layers.py").write_text("import ultralytics.utils\n")
    done = python("-c", WATCHED, model, cwd=folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_nothing_reaches_for_the_network(tmp_path):
    assert watched(tmp_path, "ultralytics:yolo11-cls-resnet18") == [[], False, False, False]


def test_a_fork_in_the_working_folder_is_used_and_told_to_keep_offline(tmp_path):
    for folder in ("nn", "utils"):
        (tmp_path / "ultralytics" / folder).mkdir(parents=True)
    for empty in ("__init__.py", "nn/tasks.py"):
        (tmp_path / "ultralytics" / empty).touch()
    (tmp_path / "ultralytics/utils/__init__.py").write_text(
        "import os\nAUTOINSTALL = 'the fork'\nONLINE = os.getenv('YOLO_OFFLINE') != 'true'\n"
    )
    assert watched(tmp_path, TINY) == [[], False, "the fork", False]


def test_building_a_plain_model_leaves_socket_alone(monkeypatch):
    """As in a process that has not imported Ultralytics. No connection is opened."""
    monkeypatch.delitem(sys.modules, "ultralytics")
    before, seen = dict(vars(socket)), []
    d2flops.count(d2flops.Model(TINY, setup=lambda: seen.append(dict(vars(socket)))), shape=(8, 8))
    assert seen == [before]


def test_an_imported_ultralytics_installs_nothing_during_a_build(monkeypatch):
    checks, seen = ultralytics.utils.checks, []
    monkeypatch.setattr(checks, "AUTOINSTALL", True)
    d2flops.count(d2flops.Model(TINY, setup=lambda: seen.append(checks.AUTOINSTALL)), shape=(8, 8))
    assert (seen, checks.AUTOINSTALL) == ([False], True)


@pytest.mark.detectron2
def test_three_families_side_by_side(tmp_path, cli):
    import transformers
    from helpers import CONFIGS, detr_config

    backbone = transformers.ResNetConfig(hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[4])
    detr_config(backbone, encoder_layers=1, decoder_layers=1).save_pretrained(tmp_path / "detr")
    models = [CONFIGS / "retinanet_small.yaml", write_model(tmp_path), f"hf:{tmp_path / 'detr'}"]
    flags = ["--data", write_coco(tmp_path / "data", with_files=False), "-n", 2, "--format", "json"]
    together = cli("compare", *models, *flags).json["reports"]
    for model, report in zip(models, together, strict=True):
        assert report["macs"] == cli("analyze", model, *flags).json["macs"]
        assert list(report["parts"]) == ["backbone", "neck", "head"]
