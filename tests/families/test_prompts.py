"""Which text a prompted model gets, and what reports say of it."""

import csv
import io

import pytest
import torch
from helpers import TINY, edit_json, write_coco
from torch import nn

import d2flops
from d2flops.data.formats import load_dataset
from d2flops.families import Subject, registry

SHAPE = (4, 5)


class Matcher(nn.Module):
    """Scores each pixel against each letter of the prompt."""

    vocabulary = ()

    def __init__(self):
        super().__init__()
        self.letters = nn.Embedding(256, 3)

    def forward(self, image, letters):
        return self.letters(letters) @ image.flatten(1)


class MatcherSubject(Subject):
    takes_prompt = True

    @property
    def own_prompt(self):
        return self.model.vocabulary

    def trainable_batch(self, call):
        return call

    def call(self, image, original, targets):
        return d2flops.Call(image, torch.tensor(list("".join(self.prompt).encode())))


class Matchers(d2flops.Family):
    prefix = "matcher"

    def build(self, name, options):
        return Matcher()

    def adopt(self, model):
        return MatcherSubject(model) if isinstance(model, Matcher) else None


@pytest.fixture(autouse=True)
def with_matchers(monkeypatch):
    installed = registry._installed()
    extended = installed._replace(families=[Matchers(), *installed.families])
    monkeypatch.setattr(registry, "_installed", lambda: extended)


def letters_and_method(model=None, data=None, **settings):
    report = d2flops.count(model or Matcher(), data, shape=SHAPE, **settings)
    return report.macs.mean / (3 * 4 * 5), report.to_dict()["method"]["prompt"]


def test_the_user_comes_first_then_the_model_then_the_data(tmp_path):
    data, knowing = write_coco(tmp_path), Matcher()
    knowing.vocabulary = ["ox", "hen"]
    assert letters_and_method(knowing, data, prompt="a cat") == (5, '"a cat" (as asked)')
    assert letters_and_method(knowing, data) == (5, '"ox", "hen" (the model\'s own)')
    assert letters_and_method(data=data) == (5, '"thing" (the data\'s category names)')
    assert letters_and_method()[0] == len("hexagonquadrilateralpentagon")


def test_data_without_names_gets_a_default_and_a_note(tmp_path):
    edit_json(data := write_coco(tmp_path), lambda content: content.pop("categories"))
    report = d2flops.count(Matcher(), data, shape=SHAPE).to_dict()
    assert report["method"]["prompt"] == '"object" (by default)'
    assert any("names no categories" in note for note in report["notes"])


def test_a_list_in_one_text_gets_a_note():
    for prompt, is_noted in [("cat, dog", True), (["cat, black", "dog"], False)]:
        assert ("one text" in str(d2flops.count(Matcher(), shape=SHAPE, prompt=prompt))) == is_noted


def test_a_long_prompt_is_used_whole_and_stated_briefly():
    letters, method = letters_and_method(prompt=["x" * 500, *["ab"] * 1202])
    assert letters == 500 + 2 * 1202
    assert "and 1,198 more" in method and len(method) < 130


def test_a_category_without_a_name_keeps_its_place(tmp_path):
    categories = [{"id": 9, "name": 7}, {"id": 1}, {"id": 4, "name": " fox "}]
    edit_json(data := write_coco(tmp_path), lambda content: content.update(categories=categories))
    assert load_dataset(str(data)).categories == ["7", "class 1", "fox"]


def test_numbered_yolo_names_are_in_the_order_of_their_labels(tmp_path):
    write_coco(tmp_path / "val")
    (tmp_path / "data.yaml").write_text("val: val\nnames: {10: c, '2': b, 0: a}")
    assert load_dataset(str(tmp_path / "data.yaml")).categories == ["a", "b", "c"]


@pytest.mark.detectron2
def test_a_registered_dataset_has_its_metadatas_names(monkeypatch):
    from detectron2.data import DatasetCatalog, MetadataCatalog

    monkeypatch.setitem(DatasetCatalog.data, "pets", lambda: [{"file_name": "1.jpg"}])
    assert load_dataset("pets").categories == [] and "pets" not in MetadataCatalog
    MetadataCatalog.get("pets").thing_classes = ["cat", "dog"]
    try:
        assert load_dataset("pets").categories == ["cat", "dog"]
    finally:
        MetadataCatalog.remove("pets")


def test_every_command_takes_it(cli):
    flags = ("--shape=4x5", "--prompt", "ox", "--prompt", "red hen", "--format=json")
    assert cli("analyze", "matcher:a", *flags).json["macs"]["mean"] == 9 * 60
    assert "red hen" in cli("unused", "matcher:a", *flags).json["method"]["prompt"]
    closed, prompted = cli("compare", TINY, "matcher:a", *flags).json["reports"]
    assert "prompt" not in closed["method"] and prompted["macs"]["mean"] == 9 * 60
    diagnosis = d2flops.diagnose_parameters(Matcher(), shape=SHAPE, prompt="ox")
    assert diagnosis.to_dict()["method"]["prompt"] == '"ox" (as asked)'


def test_a_comparison_says_if_the_prompts_differ(tmp_path):
    data = write_coco(tmp_path)
    named, same, other = (
        d2flops.count(Matcher(), data, prompt=prompt) for prompt in (None, "thing", "ox")
    )
    assert d2flops.compare([named, same]).to_dict()["warnings"] == []
    assert "not the same prompt" in d2flops.compare([named, other]).to_dict()["warnings"][0]


def test_a_prompt_that_would_have_no_effect_is_refused(cli, tmp_path):
    assert cli("analyze", TINY, "--prompt=ox").is_refusal("takes no text prompt", "--prompt")
    assert cli("compare", TINY, TINY, "--prompt=ox").is_refusal("None of these", "--prompt")
    assert cli("analyze", "matcher:a", "--prompt= ").is_refusal("--prompt", "empty")
    cli("analyze", "matcher:a", "--shape=4x5", "-o", saved := tmp_path / "report.json")
    assert cli("analyze", saved, "--prompt=ox").is_refusal("--prompt", "saved report")
    with pytest.raises(d2flops.Error, match="loader brings its own text"):
        d2flops.count(d2flops.Model(Matcher(), loader=lambda: [1]), prompt="ox")
    for wrong in (3, [["ox"]], [], {"ox"}):
        with pytest.raises(d2flops.Error, match="prompt="):
            d2flops.count(Matcher(), prompt=wrong)


def test_a_prompt_stays_text(cli):
    def shown(format):
        prompt = "--prompt==1,<script>x</script>\n\\input{y}"
        return cli("analyze", "matcher:a", "--shape=4x5", prompt, "--format", format).out

    assert "<script>x" not in (page := shown("html")) and "&lt;script&gt;x" in page
    assert "\\input" not in (latex := shown("latex")) and "textbackslash{}input" in latex
    assert next(csv.DictReader(io.StringIO(shown("csv"))))["prompt"].startswith('"=1,<script>')
