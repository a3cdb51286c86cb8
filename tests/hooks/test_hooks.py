"""The hooks, in real trainers."""

import copy
import sys

import lightning
import pytest
import torch
import yaml
from helpers import detectron2_model, image_inputs, torch_macs, training_inputs
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from d2flops.hooks.lightning import FlopCount, profile_deepspeed, profile_fvcore

MACS, NORM, ACTIVATIONS = 4 * 36 * 27, 2 * 4 * 36, 4 * 36  # at 8x8


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Dropout())

    def forward(self, x):
        return self.layers(x[0]["image"] if isinstance(x, list) else x)

    def training_step(self, batch):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.fixture
def outputs(monkeypatch):
    """The device type and dtype of each forward pass's output. The callback's pass is first."""
    seen, forward = [], Module.forward

    def watched(self, x):
        output = forward(self, x)
        seen.append((output.device.type, output.dtype))
        return output

    monkeypatch.setattr(Module, "forward", watched)
    return seen


def fit(callbacks, folder=None, example=None, **settings):
    torch.manual_seed(0)
    module = Module()
    module.example_input_array = example
    logger = CSVLogger(folder, name="", version="") if folder else False
    trainer = lightning.Trainer(
        max_steps=2,
        logger=logger,
        callbacks=callbacks,
        accelerator="cpu",
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **settings,
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.rand(4, 3, 8, 8), 2, shuffle=True))
    logged = yaml.safe_load((folder / "hparams.yaml").read_text()) if folder else None
    return module.state_dict(), logged


@pytest.mark.parametrize(
    ("profilers", "expected"),
    [
        ("fvcore", {"GMACs": (MACS + NORM) / 1e9, "MActs": ACTIVATIONS / 1e6}),
        ("deepspeed", {"GMACs": MACS / 1e9}),
        (("fvcore", "deepspeed"), {"GMACs": (MACS + NORM) / 1e9, "MActs": ACTIVATIONS / 1e6}),
    ],
)
def test_lightning_logs_and_trains_as_without_it(tmp_path, profilers, expected):
    if "deepspeed" in profilers:
        pytest.importorskip("deepspeed")
    state, logged = fit([FlopCount(profilers, (3, 8, 8))], tmp_path)
    assert logged == expected
    assert all(map(torch.equal, state.values(), fit([])[0].values()))


def test_lightning_takes_a_detectors_inputs(tmp_path):
    x = torch.ones(1, 3, 8, 8)
    given = fit([FlopCount(inputs=[{"image": x}])], tmp_path / "a")[1]
    assert given == fit([FlopCount()], tmp_path / "b", example=x)[1]
    assert given["MActs"] == ACTIVATIONS / 1e6


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: [{"image": x}], lambda x: {"x": x}])
def test_lightning_reads_any_example(tmp_path, wrap):
    logged = fit([FlopCount()], tmp_path, example=wrap(torch.ones(1, 3, 8, 8)))[1]
    assert logged == {"GMACs": (MACS + NORM) / 1e9, "MActs": ACTIVATIONS / 1e6}


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "64-true"])
def test_lightning_counts_in_the_trainers_precision(tmp_path, outputs, precision):
    state, logged = fit([FlopCount(input_size=(3, 8, 8))], tmp_path, precision=precision)
    assert logged == {"GMACs": (MACS + NORM) / 1e9, "MActs": ACTIVATIONS / 1e6}
    assert outputs[0] == outputs[-1] != ("cpu", torch.float32)
    assert all(map(torch.equal, state.values(), fit([], precision=precision)[0].values()))


def test_lightning_survives_a_failure_and_no_logger(caplog, outputs):
    assert (
        fit([FlopCount(input_size=(3, 8, 8), device="meta")])[0]["layers.1.num_batches_tracked"]
        == 2
    )
    assert "could not count" not in caplog.text
    assert (outputs[0][0], outputs[-1][0]) == ("meta", "cpu")
    assert fit([FlopCount(input_size=(5, 8, 8))])[0]["layers.1.num_batches_tracked"] == 2
    assert "could not count" in caplog.text


def test_deepspeeds_profiler():
    pytest.importorskip("deepspeed")
    assert profile_deepspeed(Module(), (3, 8, 8), torch.float32) == (MACS, 0)


def test_profilers(monkeypatch):
    flops, total, _, activations = profile_fvcore(
        Module(), (3, 8, 8), torch.float32, batch_size=2, detailed=True
    )
    assert (flops.total(), total, activations) == (
        2 * (MACS + NORM),
        2 * (MACS + NORM),
        2 * ACTIVATIONS,
    )
    with pytest.raises(NotImplementedError):
        FlopCount("thop")
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(ImportError, match="pip install deepspeed"):
        FlopCount("deepspeed")


@pytest.mark.detectron2
def test_a_detectron2_trainer():
    from detectron2.engine import SimpleTrainer

    from d2flops.hooks.detectron2 import CostHook

    start, batch, sample = (
        detectron2_model("retinanet_small.yaml"),
        training_inputs(),
        image_inputs(64, 96),
    )

    def train(*hooks):
        torch.manual_seed(0)
        model = copy.deepcopy(start).train()
        model.spare = nn.Linear(1, 1)
        trainer = SimpleTrainer(model, [batch] * 2, torch.optim.SGD(model.parameters(), lr=0.001))
        trainer.register_hooks(hooks)
        trainer.train(0, 2)
        logged = {name: value for name, (value, _) in trainer.storage.latest().items()}
        return model.state_dict().values(), logged

    train(), train()  # TorchScript changes the focal loss's arithmetic over its first calls
    plain, _ = train()
    weights, logged = train(CostHook([sample], diagnose=[batch]), CostHook(["not a sample"]))
    assert logged["cost/gmacs"] == torch_macs(start, sample) / 1e9
    assert logged["cost/parameters_breaking_ddp"] == 2
    assert all(map(torch.equal, plain, weights))
