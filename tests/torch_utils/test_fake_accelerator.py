"""Runs test_devices.py on a stand-in accelerator, in a process of its own."""

import os
import shutil

import accelerator
import pytest
from helpers import TESTS, python


@pytest.mark.skipif(not (shutil.which("c++") or os.environ.get("CI")), reason="needs a compiler")
def test_the_device_tests_pass_on_a_stand_in_accelerator(tmp_path, pytestconfig):
    accelerator.build(tmp_path / "standin.so")
    words = ["-q", "-p", "no:cacheprovider", f"--stand-in={tmp_path / 'standin.so'}"]
    words += ["--without-detectron2"] * pytestconfig.getoption("--without-detectron2")
    done = python("-m", "pytest", TESTS / "torch_utils" / "test_devices.py", *words)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
