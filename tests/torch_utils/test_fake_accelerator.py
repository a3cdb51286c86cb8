"""Runs test_devices.py on a fake accelerator, in a process of its own."""

import os
import shutil

import accelerator
import pytest
from helpers import TESTS, python


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("c++") or os.environ.get("CI")), reason="needs a compiler")
def test_the_device_tests_pass_on_a_fake_accelerator(tmp_path, pytestconfig):
    accelerator.build(tmp_path / "fakedevice.so")
    words = ["-q", "-p", "no:cacheprovider", f"--fake-accelerator={tmp_path / 'fakedevice.so'}"]
    if pytestconfig.getoption("--without-detectron2"):
        words.append("--without-detectron2")
    done = python("-m", "pytest", TESTS / "torch_utils" / "test_devices.py", *words)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
