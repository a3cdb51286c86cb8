"""`d2flops.table`, `d2flops.sweep` and `save`, which do what the command does."""

import json
import os

import numpy as np
import pytest
import torch
from helpers import SUPPORT, TESTS, TINY, python, tiny_macs
from user_models import dead_branch, interrupted, tiny, with_uncounted

import d2flops
from d2flops import Model

SAVED = TESTS / "reports" / "schema_1.json"


def means(comparison):
    return [report.macs.mean for report in comparison.reports]


def test_a_script_without_a_main_guard_runs_once_and_hears_of_its_rules(tmp_path):
    (script := tmp_path / "paper.py").write_text(
        "import d2flops\n"
        "print('started')\n"
        "d2flops.register_rule('ours::kernel', lambda call: 1)\n"
        f"table = d2flops.table({{'rows': [{{'model': {TINY!r}}}]}}, shape=(2, 3))\n"
        "print(table.reports[0].macs.mean)\n"
    )
    done = python(script)
    assert done.stdout.split() == ["started", str(tiny_macs(2, 3))], done.stderr
    assert "paper.py:4: UserWarning" in done.stderr and "rules for kernel" in done.stderr


def test_a_rows_error_prints_nothing_and_keeps_its_traceback(capfd):
    with pytest.raises(d2flops.Error, match="row 1") as caught:
        d2flops.table({"rows": [{"model": f"{SUPPORT / 'user_models.py'}:failing"}]})
    assert "Traceback" in str(caught.value.__cause__) and capfd.readouterr() == ("", "")


def test_rows_may_hold_modules_models_and_reports():
    module, report = tiny(), d2flops.count(tiny(width=12), shape=(2, 2))
    rows = [
        {"label": "Module", "model": module, "values": {"AP": np.float32(37.9)}},
        {
            "model": Model(tiny(width=8), label="Wide"),
            "shape": (3, 3),
            "values": {"AP": torch.tensor(40)},
        },
        {"label": "Report", "model": report, "values": {"AP": float("nan")}},
        {"label": "Saved", "model": SAVED, "values": {"AP": "41.20"}},
    ]
    random_state = torch.get_rng_state()
    table = d2flops.table({"shape": "9x9", "rows": rows}, shape=(2, 2))
    assert means(table) == [tiny_macs(2, 2), 2 * tiny_macs(3, 3), 3 * tiny_macs(2, 2), 3842976000]
    saved = json.loads(json.dumps(table.to_dict()))
    assert saved["table"]["values"] == [{"AP": 37.9}, {"AP": 40}, {}, {"AP": "41.20"}]
    assert [one["method"]["model"] for one in saved["reports"]] == [
        "Module",
        "Wide",
        "Report",
        "Saved",
    ]
    assert module.training and torch.equal(random_state, torch.get_rng_state())
    assert "label" not in rows[1]


def test_a_function_is_used_on_a_file_whose_paths_are_its_own(tmp_path):
    torch.save(tiny().state_dict(), tmp_path / "tiny.pth")
    (file := tmp_path / "table.yaml").write_text(f"rows: [{{model: '{TINY}', weights: tiny.pth}}]")
    here = os.getcwd()
    table = d2flops.table(file, shape=(2, 2), mapper=lambda _: torch.ones(3, 5, 5), latency=True)
    assert means(table) == [tiny_macs(5, 5)] and table.reports[0].latency_ms > 0
    assert os.getcwd() == here


def test_ctrl_c_keeps_the_finished_modules():
    rows = [{"model": model} for model in (tiny(), interrupted(height=7), tiny())]
    with pytest.raises(KeyboardInterrupt) as stop:
        d2flops.table({"rows": rows}, shape=(7, 7))
    assert means(stop.value.report) == [tiny_macs(7, 7)]
    assert stop.value.report.to_dict()["table"]["missing_rows"] == 2


@pytest.mark.parametrize(
    ("key", "values", "text", "settings", "flags"),
    [
        ("width", np.arange(4, 9, 4), "4,8", {"shape": (2, 3)}, ["--shape=2x3"]),
        ("shape", [(2, 3), "4x3"], "2x3,4x3", {"memory": True}, ["--memory"]),
    ],
)
def test_a_sweep_equals_the_commands(cli, key, values, text, settings, flags):
    sweep = d2flops.sweep(TINY, key, values, **settings)
    assert means(sweep) == [tiny_macs(2, 3), 2 * tiny_macs(2, 3)]
    done = cli("analyze", TINY, f"--sweep={key}={text}", *flags, "--format=json")
    assert sweep.to_dict() == done.json


def test_a_module_is_swept_over_its_shape():
    shapes = ((side, side) for side in (2, 5))
    assert means(d2flops.sweep(tiny(), "shape", shapes)) == [tiny_macs(2, 2), tiny_macs(5, 5)]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: d2flops.sweep(TINY, "width", "4,8"), "a list of values"),
        (lambda: d2flops.sweep(TINY, "width", []), "a list of values"),
        (lambda: d2flops.sweep(TINY, "shape", [640]), "HEIGHTxWIDTH"),
        (lambda: d2flops.sweep(TINY, "width", [4], weights="a.pth"), "d2flops.Model"),
        (lambda: d2flops.table([{"model": TINY}]), "a mapping such as"),
        (lambda: d2flops.table({"model": TINY}), "no `rows`"),
        (lambda: d2flops.table({"rows": [{"model": TINY}]}, shapes=(2, 2)), "'shape'"),
        (lambda: d2flops.table({"rows": [{"model": TINY}]}, shape=2), "`shape=`"),
        (lambda: d2flops.table({"rows": [{"model": SAVED}]}, training=True), "saved report"),
        (lambda: d2flops.table({"rows": [{"modle": TINY}]}), "row 1.*'model'"),
        (lambda: d2flops.count(SAVED).save("a.txt", depth=-1), "`depth=`"),
    ],
)
def test_mistakes(call, words):
    with pytest.raises(d2flops.Error, match=words):
        call()


RESULTS = {
    "analyze": lambda name: d2flops.count(name, shape=(2, 2)),
    "compare": lambda name: d2flops.compare([name, name], shape=(2, 2)),
    "fit": lambda name: d2flops.fit(name, shape=(2, 2), gpu_memory="1GiB", batch_size=1),
    "unused": lambda name: d2flops.diagnose_parameters(name, shape=(2, 2)),
}
FLAGS = {"compare": [TINY], "fit": ["--gpu-memory=1GiB", "--batch-size=1"]}


@pytest.mark.parametrize("command", RESULTS)
def test_save_writes_what_the_command_writes(cli, tmp_path, command):
    result = RESULTS[command](TINY)
    for suffix in ["txt", "JSON", "html", *([] if command == "unused" else ["md", "tex", "csv"])]:
        ours, theirs = tmp_path / f"python.{suffix}", tmp_path / f"command.{suffix}"
        result.save(ours)
        assert cli(command, TINY, *FLAGS.get(command, []), "--shape=2x2", "-o", theirs).status == 0
        assert ours.read_bytes() == theirs.read_bytes()


def test_save_takes_the_rows_of_a_report(cli, tmp_path):
    d2flops.count(SAVED).save(str(tmp_path / "a.txt"), depth=2, by_operator=True, by_layer=True)
    printed = cli("analyze", SAVED, "--depth=2", "--by-operator", "--by-layer").out
    assert (tmp_path / "a.txt").read_text("utf-8") == printed


def test_a_report_on_own_inputs_is_saved_and_opens(tmp_path):
    d2flops.analyze(with_uncounted(), torch.ones(1, 3, 2, 2)).save(tmp_path / "a.json")
    assert d2flops.count(tmp_path / "a.json").macs.mean == 4 * 20


@pytest.mark.parametrize(
    ("name", "words"), [("a.tex", r"End it in \.txt, \.json"), ("gone/a.txt", "no folder")]
)
def test_a_wrong_name_writes_nothing(tmp_path, name, words):
    with pytest.raises(d2flops.Error, match=words):
        d2flops.diagnose_parameters(dead_branch(), shape=(2, 2)).save(tmp_path / name)
    assert not list(tmp_path.iterdir())
