"""Whole text reports, against the files in `golden/`.

The images are 20x30, 32x24, 16x16, 20x30 and 40x10: a mean of 524.8 pixels, from 256 to 768. For
each pixel `two_stage` costs 12 MACs in its backbone, and at capacity 24 + 12 in its head. `tiny`
costs 108 + 8. To change the wording or the layout on purpose, edit the files.
"""

import re
import shutil

import pytest
from helpers import SUPPORT, TESTS, write_coco

DATA = ("--data", "instances.json")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("capacity", ("analyze", "models.py:two_stage", *DATA, "--depth=2")),
        ("training", ("analyze", "models.py:tiny", *DATA, "-n1", "--training", "--mode=measured")),
        ("comparison", ("compare", "models.py:two_stage", "models.py:filtering", *DATA)),
        ("unused", ("unused", "models.py:dead_branch", *DATA, "--indices", "2")),
    ],
)
def test_text_reports(cli, tmp_path, monkeypatch, name, words):
    write_coco(tmp_path)
    shutil.copy(SUPPORT / "user_models.py", tmp_path / "models.py")
    monkeypatch.chdir(tmp_path)
    printed = re.sub(r"(?m)^(Versions +)d2flops .*, torch .*$", r"\1...", cli(*words).out)
    printed = re.sub(r"\S*models\.py:\d+", "models.py:LINE", printed)
    assert printed == (TESTS / "golden" / f"{name}.txt").read_text("utf-8")
