"""A family from another package, found through its entry point."""

import json
import os
import shutil

import pytest
from helpers import TESTS, python

# A 1x1 convolution from 3 to 4 channels on 6x8 pixels, then 4 x 2 MACs for each of 5 points.
PARTS = {"backbone": 6 * 8 * 12, "scoring": 5 * 8}


@pytest.fixture(scope="module")
def with_plugin(tmp_path_factory):
    """Runs Python in a folder, with the package installed by pip."""
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(TESTS / "plugin", folder / "source")
    offline = ("--no-index", "--no-deps", "--no-build-isolation")
    installed = python("-m", "pip", "install", *offline, "--target", folder / "site", source)
    assert installed.returncode == 0, installed.stderr
    (folder / "four.toy.yaml").write_text("4")
    path = os.pathsep.join([str(folder / "site"), *filter(None, [os.environ.get("PYTHONPATH")])])
    return lambda *words: python(*words, cwd=folder, env={"PYTHONPATH": path})


def check(report):
    assert {name: row["macs"] for name, row in report["parts"].items()} == PARTS
    assert (report["boxes"]["scorer"]["max"], report["versions"]["toy_family"]) == (5, "1.2")


def test_its_names_and_files_are_counted(with_plugin):
    done = with_plugin("-m", "d2flops", "compare", "toy:4", "four.toy.yaml", "--format=json")
    comparison = json.loads(done.stdout)
    for report in comparison["reports"]:
        check(report)
    assert list(comparison["differences"][0]["parts"]) == list(PARTS)


def test_it_adopts_a_model_that_the_user_built(with_plugin):
    script = """
import json, torch, d2flops, toy_family
inputs = d2flops.Call(pixels=torch.rand(3, 6, 8))
print(json.dumps(d2flops.analyze(toy_family.ToyDetector(4), inputs, mode="capacity").to_dict()))
"""
    done = with_plugin("-c", script)
    check(json.loads(done.stdout))
    assert "'broken' (toy_family:NoSuchClass) does not load" in done.stderr


def test_a_broken_family_is_an_error_only_for_its_own_models(with_plugin):
    done = with_plugin("-m", "d2flops", "analyze", "broken:4")
    assert done.returncode == 2 and "NoSuchClass" in done.stderr and "Traceback" not in done.stderr
