"""The package's layers, and its public names."""

import ast
from pathlib import Path

import pytest
from helpers import python

import d2flops

PACKAGE = Path(d2flops.__file__).parent
# Each imports only those before it.
LAYERS = """errors files costs results render reports runtime tracing recording analysis sources
    compat hooks cli __main__""".split()


def imports(layer):
    for path in [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    names = set(imports(layer))
    ours = {name.split(".")[1] for name in names if name.startswith("d2flops.")}
    packages = {name.partition(".")[0] for name in names}
    allowed = set(LAYERS[: LAYERS.index(layer) + 1]) - (
        {"tracing"} if layer == "recording" else set()
    )
    assert ours <= allowed
    assert "detectron2" not in packages or layer in ("sources", "hooks")
    assert "torch" not in packages or layer not in ("costs", "results", "render")
    assert packages.isdisjoint({"ptflops", "classy_vision", "thop"})


def test_the_public_names():
    assert set(d2flops.__all__) == set(
        """analyze analyze_dataset diagnose_parameters register_rule register_type Call Error Report
        DatasetReport Summary ParameterDiagnosis Reason TracingAdapter flatten_to_tuple
        FlopCountAnalysis ActivationCountAnalysis flop_count_operators activation_count_operators
        parameter_count parameter_count_table find_unused_parameters""".split()
    )
    assert all(getattr(d2flops, name) for name in d2flops.__all__)


def test_a_config_without_detectron2_says_how_to_get_it(tmp_path):
    (config := tmp_path / "config.yaml").write_text("SEED: 1")
    script = "import sys; sys.modules['detectron2'] = None; from d2flops.cli.main import run; run()"
    done = python("-c", script, "analyze", config)
    assert done.returncode == 2 and "conda-forge" in done.stderr
