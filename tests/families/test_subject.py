"""A plug-in's `Subject` that uses the hooks of each group."""

import pytest
import torch
from helpers import write_coco
from torch import nn

import d2flops
from d2flops.data.formats import load_dataset
from d2flops.families import Anatomy, Recipe, Subject, Weights, registry
from d2flops.families.subject import LabelRanges, ProjectConfig


class Finder(nn.Module):
    """A 1x1 convolution from 1 to 2 channels, then 2 MACs for each text of the prompt."""

    def __init__(self):
        super().__init__()
        self.trunk, self.scorer, self.repeats = nn.Conv2d(1, 2, 1), nn.Linear(2, 1), 10

    def forward(self, pixels, texts, original, boxes=None):
        for _ in range(self.repeats):
            features = self.trunk(pixels).mean((0, 2, 3))
        scores = self.scorer(features.expand(texts, 2))
        return scores if boxes is None else {"loss": scores.sum() + boxes.sum()}


class FinderSubject(Subject):
    # InputHooks
    anatomy = Anatomy({"backbone": ["trunk"], "head": [""]}, known_inputs=["boxes"])
    channels = 1

    def prepare(self, image, resize):
        return super().prepare(image.resize((6, 4)) if resize else image, resize)[:1]

    def call(self, image, original, targets):
        return d2flops.Call(image[None], len(self.prompt), original, targets and targets.boxes())

    # TrainingHooks
    takes_targets = True
    label_ranges = LabelRanges(classes=3)

    def recipe(self):
        return Recipe(size=(12, 14), optimizer="sgd")

    # PromptHooks
    takes_prompt = True
    own_prompt = ("ox", "hen", "cat")

    # ConfigHooks
    seed = 7

    def own_dataset(self, training, as_images):
        return load_dataset(self.data)

    def project_config(self):
        return ProjectConfig(cfg={"side": 5})

    # ReportHooks
    notes = ("It was built by a plug-in.",)

    def resizing_notes(self):
        return ["It squashes images."]

    def notes_on(self, data):
        return [f"It has {len(data.modules)} modules."]

    # RunHooks
    weights = Weights("the plug-in's own")
    capacity_is_a_bound = True

    def adjust(self, mode, shape):
        self.model.repeats = 1

    def cost_key(self, original):
        return self.input_size(original)


class Finders(d2flops.Family):
    prefix = "finder"
    names_datasets = True

    def build(self, name, options):
        return FinderSubject(Finder())

    def adopt(self, model):
        return FinderSubject(model) if isinstance(model, Finder) else None


@pytest.fixture(autouse=True)
def with_finders(monkeypatch, tmp_path):
    installed = registry._installed()
    extended = installed._replace(families=[Finders(), *installed.families])
    monkeypatch.setattr(registry, "_installed", lambda: extended)
    data = write_coco(tmp_path, [(20, 30), (16, 16), (40, 10)])
    monkeypatch.setattr(FinderSubject, "data", str(data), raising=False)


def macs_by_part(report):
    return {name: row["macs"] for name, row in report["parts"].items()}


@pytest.mark.parametrize("mode", ["capacity", "measured"])
def test_inputs_prompt_and_report(mode):
    report = d2flops.count("finder:a", mode=mode).to_dict()
    assert macs_by_part(report) == {"backbone": 4 * 6 * 2, "head": 3 * 2}
    assert "the plug-in's own" in report["method"]["weights"]
    own_notes = {"It was built by a plug-in.", "It squashes images.", "It has 3 modules."}
    assert own_notes <= set(report["notes"])


def test_the_config_gives_the_data_the_seed_and_the_mappers_cfg():
    def mapper(cfg):
        return lambda record: torch.ones(1, cfg["side"], cfg["side"])

    report = d2flops.count(d2flops.Model("finder:a", mapper=mapper)).to_dict()
    assert (report["num_samples"], macs_by_part(report)["backbone"]) == (3, 5 * 5 * 2)
    assert "seed 7" in report["method"]["run"]


def test_training_follows_the_recipe():
    assert d2flops.diagnose_parameters("finder:a").reasons == {}
    method = d2flops.fit("finder:a", gpu_memory="8GiB", batch_size=1).to_dict()["method"]
    assert method["optimizer"] == "sgd, as it is trained" and "12x14" in str(method)


def test_equal_cost_keys_share_a_run_and_adjustments_are_undone():
    model, repeats = Finder(), []
    model.register_forward_hook(lambda module, *_: repeats.append(module.repeats))
    assert d2flops.count(model).to_dict()["num_samples"] == 3
    assert (repeats, model.repeats) == ([1], 10)


def test_every_released_hook_is_still_there():
    released = """adjust anatomy assumed_resizing batch call call_mapped capacity_is_a_bound
        changed_defaults channels cost_key device fixed_prompt input_size label_ranges load move_to
        notes notes_on own_call own_dataset own_prompt pixel_type prepare prepared project_config
        prompt recipe resizing_notes seed set_prompt size_entries takes_prompt takes_targets
        trainable_batch weights"""
    assert set(released.split()) <= set(dir(Subject))
