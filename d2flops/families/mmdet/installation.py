"""Importing mmdetection, or saying what is wrong with the way that it is installed."""

import importlib
import importlib.util
import sys
from pathlib import Path

from d2flops.errors import MissingDependencyError, first_line, require

_MMCV = "`conda install -c conda-forge mmcv`, or `mim install mmcv`"
_INSTALL = "Use `conda install -c conda-forge mmdet mmcv`, or `mim install mmdet`."


def package_folder(name: str) -> Path | None:
    """Where a package is, found without importing it."""
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def import_mmdet(purpose: str) -> None:
    """`purpose` is what needs it, such as "The config x.py"."""
    try:
        mmdet = require("mmdet", purpose, _INSTALL)
        if not mmdet.__version__.startswith("3."):
            raise MissingDependencyError(
                f"{purpose} needs mmdet 3, but {mmdet.__version__} is installed. {_INSTALL}"
            )
        importlib.import_module("mmdet.models")
    except MissingDependencyError:
        raise
    except AssertionError as error:
        raise MissingDependencyError(_refusal(error)) from error
    except ImportError as error:
        lacks_operators = "_ext" in str(error) or error.name == "mmcv"
        fix = f"It needs mmcv with operators that are compiled for this torch: use {_MMCV}."
        raise MissingDependencyError(
            f"Cannot import mmdet: {first_line(error)}. {fix if lacks_operators else _INSTALL}"
        ) from error


def _refusal(error: AssertionError) -> str:
    """mmdet checks the versions of mmcv and mmengine as it is imported."""
    version = getattr(sys.modules.get("mmcv"), "__version__", "")
    if "MMCV" not in str(error) or not version.startswith("2.2."):
        return f"Cannot import mmdet: {first_line(error)}"
    return (
        f"mmdet refuses mmcv {version} by its number alone, though they work together. Set "
        f"mmcv_maximum_version = '2.3.0' in {package_folder('mmdet')}/__init__.py, or install "
        "mmcv 2.1."
    )
