"""Each setting is declared once. It works wherever it is taken, and is refused elsewhere."""

import dataclasses
import inspect
import json

import pytest
import torch
from helpers import TESTS, TINY, python, tiny_macs
from hypothesis import given
from hypothesis import strategies as st
from user_models import tiny

import d2flops
from d2flops.cli import arguments
from d2flops.cli.commands import COMMANDS, build_parser
from d2flops.settings import Model, Settings, declared
from d2flops.tables.table_file import read_table_file

SAVED = TESTS / "reports" / "schema_1.json"
FUNCTIONS = {
    "analyze": d2flops.count,
    "compare": d2flops.compare,
    "fit": d2flops.fit,
    "unused": d2flops.diagnose_parameters,
}
# For each setting: its flag, its line in a table file, and its value in Python.
SPELLINGS = {
    "data": ("--data=a", "data: a", "a"),
    "images": ("--images=a", "images: a", "a"),
    "shape": ("--shape=2x3", "shape: 2x3", (2, 3)),
    "num_inputs": ("-nall", "num_inputs: all", None),
    "skip_unreadable": ("--skip-unreadable", "skip_unreadable: true", True),
    "prompt": ("--prompt=7", "prompt: 7", ["7"]),
    "mode": ("--mode=capacity", "mode: capacity", "capacity"),
    "training": ("--training", "training: yes", True),
    "sequence": ("--sequence", "sequence: true", True),
    "batch_size": ("--batch-size=2", "batch_size: 2", 2),
    "precision": ("--precision=bf16", "precision: bf16", "bf16"),
    "parts": ("--part=neck=0,1", "parts: {neck: [0, 1]}", {"neck": ["0", "1"]}),
    "estimate": ("--no-estimate", "estimate: false", False),
    "memory": ("--memory", "memory: true", True),
    "latency": ("--latency", "latency: true", True),
    "device": ("--device=cpu", "device: cpu", "cpu"),
    "seed": ("--seed=0", "seed: 0", 0),
    "workers": ("--workers=2", "workers: 2", 2),
    "pretrained": ("--pretrained", "pretrained: true", True),
    "trust_checkpoint": ("--trust-checkpoint", "trust_checkpoint: true", True),
    "weights": ("--weights=a.pth", "weights: a.pth", "a.pth"),
    "overrides": ("--set=a=1", "set: {a: 1}", {"a": "1"}),
    "setup": ("--setup=a:b", "setup: a:b", ["a:b"]),
    "stubs": ("--stub=a", "stubs: a", ["a"]),
    "inputs": ("--input=a=1x2:bool", "inputs: a=1x2:bool", ["a=1x2:bool"]),
    "mapper": ("--mapper=a:b", "mapper: a:b", "a:b"),
    "loader": ("--loader=a:b", "loader: a:b", "a:b"),
}


@pytest.mark.parametrize("command", FUNCTIONS)
def test_a_function_takes_its_commands_settings_with_their_defaults(command):
    function, settings = FUNCTIONS[command], declared(Settings, command=command)
    parameters = inspect.signature(function).parameters
    assert parameters.keys() - {"model", "models", "batches", "loss"} == settings.keys()
    # Python starts no workers unasked, and `fit` chooses the last two itself.
    own = {"workers", "gpu_memory", *(["batch_size", "precision"] if command == "fit" else [])}
    defaults = Settings.for_command(command, {})
    for name, setting in settings.items():
        assert name in own or parameters[name].default == getattr(defaults, name)
        assert f"{name}: {setting.help}" in function.__doc__


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_flag_the_key_and_the_keyword_agree(tmp_path, name):
    flag, line, value = SPELLINGS[name]
    parsed = build_parser().parse_args(["analyze", "m", flag])
    (tmp_path / "table.yaml").write_text(f"{line}\nrows: [{{model: m}}]")
    (row,) = read_table_file(tmp_path / "table.yaml", {}).rows
    if name in declared(Model):
        assert arguments.models_of(parsed)[0] == row.model == Model("m", **{name: value})
    else:
        found = (arguments.settings_of(parsed), row.settings)
        assert {repr(dataclasses.replace(one, given=())) for one in found} == {
            repr(Settings(**{name: value}))
        }


@pytest.mark.parametrize(
    "flag", [*(flag for flag, _, _ in SPELLINGS.values()), "-n100", "--num-gpus=1"]
)
def test_no_setting_is_ignored_on_a_saved_report(cli, flag):
    named = "--num-inputs" if flag.startswith("-n") else flag.partition("=")[0]
    assert cli("analyze", SAVED, flag).is_refusal(f"{named} cannot change a saved report")


@pytest.mark.parametrize("setting", [{"num_inputs": 1}, {"device": "cuda"}, {"images": "gone"}])
def test_nor_in_python(setting):
    with pytest.raises(d2flops.Error, match="cannot change a saved report"):
        d2flops.count(SAVED, **setting)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_refuses_the_settings_that_it_does_not_take(cli, command):
    for name in SPELLINGS.keys() - declared(Model, Settings, command=command).keys():
        assert cli(command, TINY, SPELLINGS[name][0]).is_refusal(f"not take {SPELLINGS[name][0]}")
    assert command == "fit" or cli(command, TINY, "--ddp").is_refusal("--ddp")


def test_flags_that_would_be_ignored(cli):
    assert cli("analyze", TINY, "--sweep=width=1,2", "--depth=2").is_refusal("--depth", "one model")
    assert cli("analyze", TINY, "--loader=a:b", "--skip-unreadable").is_refusal("no effect")
    assert cli("unused", SAVED).is_refusal("saved report")


@pytest.mark.parametrize("name", ["training", "memory", "latency"])
def test_the_text_false_is_no_switch(name):
    image = torch.ones(1, 3, 2, 2)
    for function, inputs in [(d2flops.analyze, image), (d2flops.analyze_dataset, [image])]:
        with pytest.raises(d2flops.Error, match="True or False"):
            function(tiny(), inputs, **{name: "False"})


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("name", declared(Settings))
@given(value=VALUES)
def test_any_value_is_refused_by_name_or_kept_in_a_stable_form(name, value):
    try:
        checked = Settings(**{name: value})
    except d2flops.Error as error:
        assert f"`{name}=`" in str(error)
    else:
        assert repr(dataclasses.replace(checked)) == repr(checked)


def test_a_table_takes_the_flags_of_a_model(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "paper").mkdir()
    (tmp_path / "ours.py").write_text("import torch\ndef square(_): return torch.ones(3, 5, 5)")
    torch.save(tiny(width=8).state_dict(), "wide.pth")
    (tmp_path / "paper" / "table.yaml").write_text(f"shape: 2x2\nrows: [{{model: '{TINY}'}}]")
    flags = ("--set=width=8", "--weights=wide.pth", "--mapper=ours.py:square", "--format=json")
    (report,) = cli("table", "paper/table.yaml", *flags).json["reports"]
    assert report["macs"]["mean"] == 2 * tiny_macs(5, 5)
    assert "4 of 4 keys" in report["method"]["weights"]
    assert cli("table", "paper/table.yaml", *flags, "--weights=b.pth").is_refusal("once")


def test_a_json_config_with_a_prefix_is_no_saved_report(cli, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps({"model": {"type": "Nothing"}}))
    for words in (["analyze"], ["fit", "--gpu-memory=1GiB"]):
        done = cli(*words, f"mmdet:{config}")
        assert done.status == 2 and "mmdet" in done.err
        assert "saved report" not in done.err and "No such file" not in done.err


def test_the_users_line_is_named_in_a_file_that_is_called_like_ours(cli, tmp_path):
    (file := tmp_path / "d2flops_models.py").write_text("def net():\n    return {}['width']\n")
    assert cli("analyze", f"{file}:net", "--shape=8x8").is_refusal("d2flops_models.py:2")


def test_saved_reports_need_no_torch():
    script = "import sys, d2flops; print(d2flops.compare(sys.argv[1:]), 'torch' in sys.modules)"
    assert python("-c", script, SAVED, SAVED).stdout.endswith("False\n")
