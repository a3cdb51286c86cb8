"""Every entry point leaves the model, the inputs and the process as they were."""

import argparse
import contextlib
import functools
import gzip
import io
import logging
import os
import queue
import random
import weakref
import zipfile

import numpy as np
import pytest
import torch
from counting_cases import Net
from entry_points import ENTRY_POINTS
from helpers import detectron2_model, training_inputs
from torch import nn
from untidy import Untidy, fingerprint

import d2flops


@pytest.mark.parametrize("error", [None, ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_nothing_is_left_behind(name, error):
    model, x, run = Untidy(error), torch.rand(2, 3, 2, 2), ENTRY_POINTS[name]
    model.conv.weight.grad = torch.ones(4, 3, 1, 1)
    before = fingerprint(model, x)
    is_caught = error is None or (name.startswith("ptflops") and error is ZeroDivisionError)
    with contextlib.nullcontext() if is_caught else pytest.raises((error, d2flops.Error)):
        assert run(model, x) == run(model, x)
    assert fingerprint(model, x) == before
    torch.save(model, io.BytesIO())


TABLES = {}


class SharesCaches(nn.Linear):
    size = last = None

    @functools.lru_cache  # noqa: B019
    def table(self):
        return self.weight @ self.weight

    def forward(self, x):
        if SharesCaches.size != x.shape:
            SharesCaches.size, SharesCaches.last = x.shape, x.detach()
        return x @ TABLES.setdefault("table", self.table()) + self.last


@pytest.mark.parametrize("mode", ["measured", "capacity"])
def test_caches_outside_the_instance(mode):
    model, x = SharesCaches(4, 4), torch.ones(1, 4)
    assert d2flops.analyze_dataset(model, [x, x], mode=mode).macs.min == 64 + 16
    assert (TABLES, model.size, model.last) == ({}, None, None)
    assert model.table.cache_info().currsize == 0


def caller_of(cached):
    """A model that calls `cached(model, rows)`, from the closure of its `forward`."""

    class Caller(nn.Linear):
        def forward(self, x):
            cached(self, float(x.shape[0]))
            return super().forward(x)

    return Caller(4, 4)


@pytest.mark.parametrize("maxsize", [None, 8])
@pytest.mark.parametrize("mode", ["measured", "capacity"])
def test_an_lru_cache_that_gains_no_tensor_is_kept(mode, maxsize):
    @functools.lru_cache(maxsize)
    def label(model, rows):
        return {"name": f"{rows} rows", "format": lambda: rows} if rows else torch.ones(1)

    model = caller_of(label)
    users_own = label(model, 0)
    d2flops.analyze(model, torch.ones(2, 4), mode=mode)
    assert label.cache_info().currsize == 2 and label(model, 0) is users_own


HIDING_PLACES = {
    "plain": lambda tensor: tensor,
    "dict": lambda tensor: {"a": [tensor]},
    "set": lambda tensor: {tensor},
    "closure": lambda tensor: lambda: tensor,
    "partial": lambda tensor: functools.partial(torch.add, tensor),
    "module": lambda tensor: Net(None, table=tensor),
    "array": lambda tensor: tensor.detach().numpy()[1:],
}


@pytest.mark.parametrize("maxsize", [None, 8])
@pytest.mark.parametrize("place", HIDING_PLACES)
def test_an_lru_cache_that_gains_a_tensor_is_emptied(place, maxsize):
    @functools.lru_cache(maxsize)
    def table(model, rows):
        return HIDING_PLACES[place](model.weight * 2)

    model, samples = caller_of(table), [torch.ones(rows, 4) for rows in (2, 3)]
    table(model, 0)
    d2flops.analyze_dataset(model, samples)
    assert table.cache_info().currsize == 0


def test_an_lru_cache_that_a_later_sample_fills_is_emptied():
    box = functools.cache(list)

    def forward(m, x):
        box().extend(x[1:])
        return x + 1

    model = Net(forward)
    d2flops.analyze_dataset(model, [torch.ones(1), torch.ones(2)])
    assert box() == []


def test_files_that_the_model_writes_stay_readable(tmp_path):
    def forward(m, x):
        m.log.write(b"ran")
        m.archive.writestr("output", "ran")
        return x + 1

    with gzip.open(tmp_path / "a.gz", "w") as log, zipfile.ZipFile(tmp_path / "a.zip", "w") as zip:
        d2flops.analyze(Net(forward, log=log, archive=zip), torch.ones(1))
    assert gzip.decompress((tmp_path / "a.gz").read_bytes()) == b"ran"
    assert zipfile.Path(tmp_path / "a.zip", "output").read_text() == "ran"


def test_what_belongs_to_the_process_keeps_what_it_was_told(monkeypatch):
    class Jobs(queue.Queue):
        pass

    class Handler(logging.Handler):
        pass

    def forward(m, x):
        m.jobs.put("job")
        m.handler.setLevel(logging.ERROR)
        m.environment["D2FLOPS_TEST"] = "after"
        return x + 1

    monkeypatch.setenv("D2FLOPS_TEST", "before")
    model = Net(forward, jobs=Jobs(), handler=Handler(), environment=os.environ)
    d2flops.analyze(model, torch.ones(1))
    told = model.jobs.qsize(), model.handler.level, os.environ["D2FLOPS_TEST"]
    assert told == (1, logging.ERROR, "after")


def test_a_pending_backward_pass_still_works():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.rand(3, 4)
    loss = model(x).square().sum()
    d2flops.analyze(model, x, training=True)
    d2flops.FlopCountAnalysis(model, x).total()
    loss.backward()
    assert model[0].weight.grad is not None


@pytest.mark.parametrize("mode", ["measured", "capacity"])
def test_a_report_does_not_keep_the_model_alive(mode):
    model = nn.Sequential(nn.Linear(4, 4))
    report, weight = (
        d2flops.analyze(model, torch.ones(1, 4), mode=mode),
        weakref.ref(model[0].weight),
    )
    del model
    assert report.macs == 16 and weight() is None


def test_gradient_hooks_do_not_fire():
    model, fired = nn.Linear(4, 1), []
    model.weight.register_hook(fired.append)
    model.weight.register_post_accumulate_grad_hook(fired.append)
    d2flops.analyze(model, torch.ones(1, 4), training=True)
    d2flops.diagnose_parameters(model, [torch.ones(1, 4)])
    assert fired == []
    model(torch.ones(1, 4)).backward()
    assert len(fired) == 2


def test_what_a_run_does_to_parameters_is_undone():
    def forward(m, x):
        m.fc.bias.requires_grad_(False)
        m.fc.weight.register_hook(fired.append)
        return m.lazy(m.fc(x))

    model, fired = Net(forward, fc=nn.Linear(4, 1), lazy=nn.LazyLinear(2)), []
    model.fc.weight.register_hook(lambda gradient: None)
    assert d2flops.analyze(model, torch.ones(1, 4)).macs == 4 + 2
    model.fc(torch.ones(1, 4)).backward()
    assert fired == [] and model.fc.bias.requires_grad
    assert type(model.lazy) is nn.LazyLinear and nn.parameter.is_lazy(model.lazy.weight)


def test_containers_in_the_inputs_are_copied():
    class Popping(nn.Linear):
        def forward(self, batch):
            batch[0]["extra"][:] = 0
            return super().forward(batch.pop().pop("image"))

    inputs = [{"image": torch.ones(1, 4), "extra": np.ones(2)}]
    d2flops.analyze(Popping(4, 2), inputs)
    d2flops.FlopCountAnalysis(Popping(4, 2), inputs).total()
    assert "image" in inputs[0] and inputs[0]["extra"].all()


class Slotted:
    __slots__ = ("count", "unset")

    def __init__(self):
        self.count = 0


class Helper:
    def __init__(self):
        self.count = 0


def _step(holder):
    holder.count += 1
    holder.unset = 1


def _counts(holder):
    return holder.count, hasattr(holder, "unset")


def _nested_config():
    return argparse.Namespace(a={"b": argparse.Namespace(c=[argparse.Namespace(count=0)])})


def _transformers_config():
    from transformers import ResNetConfig

    return ResNetConfig(count=0)


def _yacs_config():
    from fvcore.common.config import CfgNode

    return CfgNode({"MODEL": {"count": 0}})


# How to make an object, how a forward pass changes it, and how to read it.
HELD = {
    "object": (Helper, _step, _counts),
    "slots": (Slotted, _step, _counts),
    "namespace": (_nested_config, lambda c: _step(c.a["b"].c[0]), repr),
    "transformers config": (_transformers_config, _step, _counts),
    "yacs config": (_yacs_config, lambda c: _step(c.MODEL), repr),
    "array": (lambda: np.zeros(3), lambda a: a[1:].fill(1), np.ndarray.tolist),
    "array in an object": (
        lambda: argparse.Namespace(seen=np.zeros(2)),
        lambda o: o.seen.fill(1),
        repr,
    ),
    "tensor in an object": (
        lambda: argparse.Namespace(seen=torch.zeros(2)),
        lambda o: o.seen.add_(1),
        repr,
    ),
    "torch generator": (
        torch.Generator,
        lambda g: torch.rand(1, generator=g),
        lambda g: g.get_state().tolist(),
    ),
    "NumPy generator": (
        np.random.default_rng,
        lambda g: g.random(),
        lambda g: g.bit_generator.state,
    ),
    "RandomState": (np.random.RandomState, lambda g: g.rand(), lambda g: g.get_state()[2]),
    "bound method": (
        lambda: np.random.default_rng(0).uniform,
        lambda draw: draw(),
        lambda draw: draw.__self__.bit_generator.state,
    ),
    "partial": (
        lambda: functools.partial(torch.rand, generator=torch.Generator()),
        lambda draw: draw(1),
        lambda draw: draw.keywords["generator"].get_state().tolist(),
    ),
    "sampler": (
        lambda: torch.utils.data.WeightedRandomSampler([1, 2], 1, generator=torch.Generator()),
        list,
        lambda sampler: sampler.generator.get_state().tolist(),
    ),
    "Random": (random.Random, random.Random.random, random.Random.getstate),
}
RUNS = {
    "measured": d2flops.analyze,
    "capacity": functools.partial(d2flops.analyze, mode="capacity"),
    "training": functools.partial(d2flops.analyze, training=True),
    "trace": lambda model, inputs: d2flops.FlopCountAnalysis(model, inputs).total(),
    "unused": d2flops.find_unused_parameters,
}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("kind", HELD)
def test_what_the_model_or_its_inputs_hold(kind, run):
    make, change, read = HELD[kind]

    def forward(m, x, samples):
        change(m.held), change(samples[0]["given"])
        return m.fc(x).sum()

    own, given = make(), make()
    before = read(own), read(given)
    RUNS[run](Net(forward, fc=nn.Linear(2, 2), held=own), (torch.ones(1, 2), [{"given": given}]))
    assert (read(own), read(given)) == before
    change(own)
    assert read(own) != before[0]


@pytest.mark.parametrize(("depth", "is_restored"), [(3, True), (4, False)])
def test_the_documented_reach(depth, is_restored):
    chain = [Helper() for _ in range(depth)]
    for outer, inner in zip(chain, chain[1:], strict=False):
        outer.inner = inner
    model = Net(lambda m, x: _step(chain[-1]) or x + 1, helper=chain[0])
    d2flops.analyze(model, torch.ones(1))
    assert (chain[-1].count == 0) == is_restored


def test_a_scripted_model_keeps_its_mode_and_statistics():
    model = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    d2flops.analyze(model, torch.rand(3, 4), training=True)
    d2flops.analyze(model, torch.rand(3, 4))
    assert all(module.training for module in model.modules())
    assert not model.state_dict()["1.running_mean"].any()
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.detectron2
def test_the_callers_event_storage_hears_nothing():
    from detectron2.utils.events import EventStorage, get_event_storage

    model, inputs = detectron2_model("mask_rcnn_small.yaml").train(), training_inputs()
    with EventStorage() as storage:
        d2flops.analyze(model, inputs, training=True)
        d2flops.find_unused_parameters(model, inputs)
        assert get_event_storage() is storage and not storage.histories()
