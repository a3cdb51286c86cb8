"""Exported programs and TorchScript, as files and as modules, against the model they came from."""

import io
import os
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
from counting_cases import Net
from helpers import python
from torch import nn

import d2flops

IMAGE = torch.rand(1, 3, 16, 16)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.position = nn.Conv2d(8, 8, 3), nn.Parameter(torch.rand(8, 1, 1))

    def forward(self, x):
        y = self.conv(self.conv(x)) + self.position
        return y @ y.transpose(-1, -2)


def detector(neck=None):
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8))
    parts = {"backbone": backbone, "neck": neck or nn.Conv2d(8, 8, 3), "head": nn.Conv2d(8, 4, 1)}
    return nn.Sequential(OrderedDict(parts)).eval()


def figures(report):
    saved = report.to_dict()
    parts = {name: (row["macs"], row["parameters"]) for name, row in saved["parts"].items()}
    keys = ("macs", "fvcore", "activations", "used_parameters", "uncounted", "notes", "input_sizes")
    return {key: saved[key] for key in keys} | {"parts": parts, "total": report.parameters}


def save_program(path, model, *args, **options):
    torch.export.save(torch.export.export(model, args, **options), str(path))
    return path


@pytest.mark.parametrize("mode", ["measured", "capacity"])
def test_an_exported_program_has_its_models_figures(mode, tmp_path):
    model = detector(Attention())
    model.backbone.insert(1, nn.BatchNorm2d(8).eval())
    expected = figures(d2flops.analyze(model, IMAGE))
    module = torch.export.export(model, (IMAGE,)).module()
    assert figures(d2flops.analyze(module, IMAGE, mode=mode)) == expected
    file = save_program(tmp_path / "net.pt2", model, IMAGE)
    assert figures(d2flops.count(file, mode=mode, num_inputs=1)) == expected
    with pytest.raises(d2flops.Error, match=r"exported with .* \(1, 3, 16, 16\)"):
        d2flops.count(file, shape=(20, 20))


def test_a_program_with_several_structured_inputs_and_a_batch(tmp_path):
    class Fusion(nn.Module):
        def __init__(self):
            super().__init__()
            self.see, self.read, self.idle = nn.Conv2d(4, 2, 1), nn.Linear(5, 2), nn.Linear(1, 1)

        def forward(self, inputs, text, scale):
            return self.see(torch.cat([inputs["rgb"], inputs["heat"]], 1)) * scale, self.read(text)

    inputs = {"rgb": torch.rand(2, 3, 6, 7), "heat": torch.rand(2, 1, 6, 7)}
    file = save_program(tmp_path / "net.pt2", Fusion(), inputs, torch.rand(2, 5), 3)
    report = d2flops.count(file, num_inputs=1)
    assert (report.macs.mean, report.to_dict()["batch_size"]) == (2 * (42 * 8 + 10), 2)
    idle = [name for name in torch.export.load(str(file)).module().state_dict() if "idle" in name]
    assert (report.parameters, report.used_parameters) == (22 + len(idle), 22)  # torch 2.4 has none
    assert d2flops.diagnose_parameters(file, num_inputs=1).breaks_ddp == idle


def test_a_program_with_dynamic_sizes(tmp_path):
    sizes = {n: torch.export.Dim(f"size{n}", min=8, max=999) for n in (2, 3)}
    model, example = detector(), torch.rand(2, 3, 16, 18)
    sizes[0] = torch.export.Dim("batch", max=64)
    file = save_program(tmp_path / "net.pt2", model, example, dynamic_shapes=(sizes,))
    settings = {"shape": (20, 30), "batch_size": 3}
    assert figures(d2flops.count(file, **settings)) == figures(d2flops.count(model, **settings))


@pytest.mark.parametrize("make", [torch.jit.script, lambda model: torch.jit.trace(model, IMAGE)])
def test_torchscript_has_its_models_figures(make, tmp_path, cli):
    model = detector()
    expected, script = figures(d2flops.analyze(model, IMAGE)), make(model)
    frozen = torch.jit.freeze(script)
    for one in (script, frozen):
        assert figures(d2flops.analyze(one, IMAGE)) == expected
    script.save(tmp_path / "net.pt")
    frozen.save(tmp_path / "frozen.torchscript")
    # A frozen script is saved without its modules' names.
    for name, parts in (("net.pt", expected["parts"]), ("frozen.torchscript", {})):
        trusted = d2flops.Model(tmp_path / name, trust_checkpoint=True)
        assert figures(d2flops.count(trusted, shape=(16, 16))) == expected | {"parts": parts}
        assert cli("analyze", tmp_path / name).is_refusal("TorchScript", "--trust-checkpoint")


class Scale:
    def __init__(self):
        self.factor = 2.0


class HoldsAnObject(nn.Module):
    """As torchvision's detectors do, it takes a list and holds an object of its own class."""

    def __init__(self):
        super().__init__()
        self.conv, self.scale = nn.Conv2d(3, 4, 5), Scale()

    def forward(self, images: list[torch.Tensor]):
        return self.conv(torch.stack(images)) * self.scale.factor


def test_a_scripted_detector_in_a_process_that_lacks_its_classes(tmp_path):
    torch.jit.script(HoldsAnObject()).save(tmp_path / "net.pt")
    words = ("-m", "d2flops", "analyze", tmp_path / "net.pt", "--trust-checkpoint", "--format=csv")
    assert f",total,,{4 * 75}," in python(*words, "--shape=5x5").stdout


def test_a_programs_pickles_run_no_code_unless_it_is_trusted(tmp_path):
    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(Marks(), pickled := io.BytesIO())
    whole = zipfile.ZipFile(save_program(tmp_path / "whole.pt2", detector(), IMAGE))
    with zipfile.ZipFile(tmp_path / "net.pt2", "w") as archive:
        for name in whole.namelist():
            is_inputs = "sample_inputs" in name or "example_inputs" in name
            archive.writestr(name, pickled.getvalue() if is_inputs else whole.read(name))
    with pytest.raises(d2flops.Error, match="trust_checkpoint"):
        d2flops.count(tmp_path / "net.pt2")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("prefix", ["", "ultralytics:", "hf:", "timm:", "mmdet:", "torchvision:"])
@pytest.mark.parametrize(("name", "kind"), [("a.onnx", "ONNX"), ("a.ENGINE", "TensorRT")])
def test_another_runtimes_file_is_called_what_it_is(cli, tmp_path, prefix, name, kind):
    (tmp_path / name).write_bytes(b"\x08\x08")
    assert cli("analyze", f"{prefix}{tmp_path / name}").is_refusal(kind, ".pt2")


@pytest.mark.parametrize("name", ["net.pt2", "net.torchscript"])
def test_a_missing_or_damaged_file(cli, tmp_path, name):
    assert cli("analyze", tmp_path / name).is_refusal("no file")
    (tmp_path / name).write_bytes(b"PK\x03\x04 cut short")
    assert cli("analyze", tmp_path / name, "--trust-checkpoint").is_refusal("must be whole")


def engine(x):
    """As ONNX Runtime or OpenVINO would, it turns an image into features without torch."""
    return torch.from_numpy(np.asarray(x).reshape(1, -1) @ np.ones((768, 10), "float32"))


@pytest.mark.parametrize("mode", ["measured", "capacity"])
@pytest.mark.parametrize(
    ("function", "inputs", "is_uncounted"),
    [
        (lambda m, x: engine(x), IMAGE, True),
        (lambda m, x: engine(x), IMAGE.flatten(1), True),
        (lambda m, x: engine(x), IMAGE.numpy(), True),
        (lambda m, x: m.head(engine(x / 255)), IMAGE, True),
        (lambda m, x: m.conv(torch.from_numpy(x.numpy()[..., ::-1].copy())), IMAGE, False),
        (lambda m, x: m.conv(x).numpy(), IMAGE, False),
    ],
)
def test_a_network_that_runs_outside_torch_is_uncounted(function, inputs, is_uncounted, mode):
    model = Net(function, head=nn.Linear(10, 1), conv=nn.Conv2d(3, 4, 1))
    report = d2flops.analyze(model, inputs, mode=mode)
    assert bool(report.uncounted) == is_uncounted != ("exact for any weights" in str(report))
