"""The package's layers, and its public names."""

import ast
import graphlib
import re
from pathlib import Path

import pytest
from helpers import python

import d2flops

PACKAGE = Path(d2flops.__file__).parent
FILES = sorted(PACKAGE.rglob("*.py"))
# Each imports only those before it.
LAYERS = """version errors files progress anatomy costs results gpus render reports setting_types
    settings torch_utils guard recording data families tracing parallel planning passes tables api
    compat hooks __init__ cli __main__""".split()
CORE = ("anatomy", "results", "render", "reports", "torch_utils", "guard", "recording")
LIBRARIES = {"detectron2", "torchvision", "timm", "transformers", "ultralytics", "mmdet"}


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def nodes(path):
    """At any depth, so that imports in functions and under TYPE_CHECKING count too."""
    return ast.walk(ast.parse(path.read_text("utf-8")))


def file_of(module):
    place = PACKAGE.parent.joinpath(*module.split("."))
    return next(
        (path for path in (place.with_suffix(".py"), place / "__init__.py") if path in FILES), None
    )


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if file_of(submodule) else node.module


def own_imports(path):
    return set(filter(None, map(file_of, imports(path))))


@pytest.mark.parametrize("layer", sorted(set(map(layer_of, FILES))))
def test_imports_point_one_way(layer):
    files = [path for path in FILES if layer_of(path) == layer]
    ours = {layer_of(other) for path in files for other in own_imports(path)}
    packages = {name.partition(".")[0] for path in files for name in imports(path)}
    assert ours <= set(LAYERS[: LAYERS.index(layer) + 1])
    assert packages.isdisjoint(LIBRARIES) or layer in ("data", "families", "hooks")
    assert "torch" not in packages or layer not in ("costs", "results", "render", "reports", "cli")
    assert packages.isdisjoint({"ptflops", "classy_vision", "thop"})
    assert "argparse" not in packages or layer == "cli"
    if layer == "cli":
        assert ours.isdisjoint({"torch_utils", "guard", "recording", "data"})


def test_no_import_circles():
    graph = {path: own_imports(path) for path in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_the_core_names_no_family():
    names = re.compile("|".join([*LIBRARIES, "roi_head", "bottom_up", "pixel_level", "sem_seg"]))
    core = [path for path in FILES if layer_of(path) in CORE]
    assert [path.name for path in core if names.search(path.read_text("utf-8"))] == []


def test_only_the_command_line_speaks_of_flags():
    below = [path for path in FILES if layer_of(path) not in ("cli", "__init__")]
    speaking = [path for path in below if re.search(r"--[a-z]", path.read_text("utf-8"))]
    # A remedy, or the mending of a wrong guess, is a flag to type.
    assert speaking == [PACKAGE / "render/notes.py", PACKAGE / "render/tables/fit.py"]


def test_classes_and_public_properties_have_docstrings():
    def needs_one(node):
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            return any("property" in ast.unparse(d) for d in node.decorator_list)
        return isinstance(node, ast.ClassDef)

    bare = [
        f"{path.name}: {node.name}"
        for path in FILES
        for node in nodes(path)
        if needs_one(node) and not ast.get_docstring(node)
    ]
    assert bare == []


def test_the_public_names():
    assert set(d2flops.__all__) == set(
        """analyze analyze_dataset diagnose_parameters register_rule register_type Call Error Report
        DatasetReport Summary ParameterDiagnosis Reason TracingAdapter flatten_to_tuple
        FlopCountAnalysis ActivationCountAnalysis flop_count_operators activation_count_operators
        parameter_count parameter_count_table find_unused_parameters
        count compare sweep table Model Comparison Family fit FitReport""".split()
    )
    assert all(getattr(d2flops, name) for name in d2flops.__all__)


def test_a_config_without_detectron2_says_how_to_get_it(tmp_path):
    (config := tmp_path / "config.yaml").write_text("SEED: 1")
    script = "import sys; sys.modules['detectron2'] = None; from d2flops.cli.main import run; run()"
    done = python("-c", script, "analyze", config)
    assert done.returncode == 2 and "conda-forge" in done.stderr
