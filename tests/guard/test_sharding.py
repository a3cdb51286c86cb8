"""A sharded model is refused before anything is touched."""

import json

import pytest
from entry_points import ENTRY_POINTS
from helpers import SUPPORT, torchrun

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    result = tmp_path_factory.mktemp("sharded") / "result.json"
    done = torchrun(SUPPORT / "sharded_training.py", result)
    assert result.exists(), done.stderr
    return json.loads(result.read_text()).values()


def test_every_entry_point_refuses(outcomes):
    for _, counted in outcomes:
        assert all("before you wrap it" in counted["refusals"][name] for name in ENTRY_POINTS)


def test_the_callback_logs_one_line(outcomes):
    for _, counted in outcomes:
        (line,) = counted["logged"]
        assert "training goes on" in line and "before you wrap it" in line


def test_training_goes_on_bit_for_bit(outcomes):
    for plain, counted in outcomes:
        assert counted["losses"] == plain["losses"] and plain["losses"][-1] < plain["losses"][0]
