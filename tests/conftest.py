import gc
import importlib.util
import json
import sys
from typing import NamedTuple

import accelerator
import pytest
import torch
from hypothesis import settings

# Walking the million objects that the libraries import would take an eighth of the suite's time.
gc.set_threshold(100_000, 50, 100)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# For CI's runs on other versions, where the operators differ and the shapes have been tried.
settings.register_profile("few", settings.get_profile("seeded"), max_examples=10)


def pytest_addoption(parser):
    parser.addoption(
        "--without-detectron2", action="store_true", help="leave out the tests that need it"
    )
    parser.addoption(
        "--mmdet", action="store_true", help="run the tests that need it, without detectron2"
    )
    parser.addoption(
        "--fake-accelerator", metavar="LIBRARY", help="run the device tests on accelerator.cpp"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "mmdet: needs mmdetection, and runs in `make test-mmdet`")
    if config.getoption("--mmdet") and importlib.util.find_spec("mmdet") is None:
        raise pytest.UsageError("mmdet is missing. Use `make test-mmdet`.")
    if library := config.getoption("--fake-accelerator"):
        accelerator.register(library)


def pytest_collection_modifyitems(config, items):
    if importlib.util.find_spec("mmdet") is None:
        items[:] = [item for item in items if not item.get_closest_marker("mmdet")]
    if config.getoption("--without-detectron2") or config.getoption("--mmdet"):
        items[:] = [item for item in items if not item.get_closest_marker("detectron2")]
    elif importlib.util.find_spec("detectron2") is None:
        raise pytest.UsageError("detectron2 is missing. Use `make test`, or --without-detectron2.")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Naming a model's file puts its folder on the path, which must not reach the next test."""
    monkeypatch.setattr(sys, "path", sys.path.copy())


class Finished(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status in (0, 1), self.err
        return json.loads(self.out)

    def is_refusal(self, *words):
        """Bad input: status 2, and a short message with these words."""
        assert (self.status, self.out) == (2, "")
        assert "Traceback" not in self.err and len(self.err.splitlines()) <= 2
        assert all(word in self.err for word in words), self.err
        return True


def _runner(main, capfd):
    def run(*words):
        capfd.readouterr()
        try:
            status = main([str(word) for word in words])
        except SystemExit as exit:
            status = exit.code
        return Finished(status, *capfd.readouterr())

    return run


@pytest.fixture
def cli(capfd):
    from d2flops.cli.main import main

    return _runner(main, capfd)


@pytest.fixture
def tool(capfd):
    from d2flops.cli.analyze_model import main

    return _runner(main, capfd)
