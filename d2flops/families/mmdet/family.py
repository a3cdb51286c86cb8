"""The mmdetection family: from a config to a model with its weights."""

import copy
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Hashable, MutableMapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from torch import nn

from d2flops.errors import Error, InputError, MissingDependencyError, first_line, require
from d2flops.families.building import building
from d2flops.families.checkpoints.reading import read_checkpoint
from d2flops.families.family import BuildOptions, Family
from d2flops.families.mmdet.checkpoints import (
    clear_weights,
    initialise,
    published_weights,
    random_language_models,
)
from d2flops.families.mmdet.config import cause_of, default_scope, notes_on_overrides, read_config
from d2flops.families.mmdet.global_state import own_state, scope_of
from d2flops.families.mmdet.subject import Detector
from d2flops.families.mmdet.zoo import find_config, package_folder
from d2flops.families.subject import Subject
from d2flops.guard.randomness import seed_everything
from d2flops.results.method import Weights
from d2flops.torch_utils.devices import kept_on

_LEAST_EPSILON = 1e-30


class MMDetection(Family):
    """Config files, and the names of those that come with it."""

    prefix = "mmdet"
    libraries = ("mmdet", "mmcv", "mmengine")
    names_datasets = True

    def owns(self, name: str) -> bool:
        return is_its_config(name)

    def is_stock(self, name: str) -> bool:
        return not os.path.isfile(os.path.expanduser(name))

    def build(self, name: str, options: BuildOptions) -> Subject:
        import_mmdet(f"The mmdetection config {name}")
        path = find_config(name)
        cfg = read_config(path, options)
        checkpoint = published_weights(path, options)
        seed = (cfg.get("randomness") or {}).get("seed")
        seed_everything(next(s for s in (options.seed, seed, 0) if s is not None))
        subject = Detector(
            _build_model(path, cfg, options), cfg, only_predicts=not options.training
        )
        subject.seed = seed
        subject.notes = [*subject.notes, *notes_on_overrides(options.overrides)]
        if checkpoint is not None:
            subject.load(read_checkpoint(checkpoint, options.trust_checkpoint))
        elif cfg.get("load_from"):
            subject.weights = Weights(why_random="the config's load_from is not read")
        return subject

    def adopt(self, model: nn.Module) -> Subject | None:
        detectors = sys.modules.get("mmdet.models.detectors")
        if detectors is None or not isinstance(model, detectors.BaseDetector):
            return None
        cfg = getattr(model, "cfg", None)  # where `init_detector` leaves it
        return Detector(model, cfg if isinstance(cfg, sys.modules["mmengine"].Config) else None)

    def isolated(self) -> AbstractContextManager[Any]:
        return own_state()

    def set_up_by(self, owners: Sequence[Hashable]) -> AbstractContextManager[Any]:
        return scope_of(owners)


def _build_model(path: Path, cfg: Any, options: BuildOptions) -> nn.Module:
    from mmdet.registry import MODELS

    try:
        described = copy.deepcopy(cfg.model)
        if "data_preprocessor" in cfg:  # as mmengine's runner has it
            described.setdefault("data_preprocessor", cfg.data_preprocessor)
        _read_the_teachers_config(described)
        _adapt_batch_norms(described)
        pretrained = clear_weights(described)
        with (
            own_state(default_scope(cfg)),
            kept_on(options.device()),
            building(options),
            random_language_models(may_download=options.pretrained),
        ):
            model = MODELS.build(described)
            if options.expects_to_be_measured() and hasattr(model, "init_weights"):
                initialise(model, pretrained)
    except Error:
        raise
    except Exception as error:
        cause = _missing_language_files(cfg, error) or cause_of(error)
        raise InputError(f"Cannot build the model of {path}: {cause}.") from error
    if not hasattr(model, "test_step"):
        raise InputError(f"The model of {path} is a {type(model).__name__}, and not a detector.")
    return model


def _missing_language_files(cfg: Any, error: Exception) -> str:
    """transformers would blame the network, which it was not allowed to use."""
    name = (cfg.model.get("language_model") or {}).get("name")
    if not name or not isinstance(error, OSError) or str(name) not in str(error):
        return ""
    return (
        f"its text encoder's config and tokenizer are not on this machine. Run `hf download {name} "
        "config.json tokenizer.json tokenizer_config.json`, or name a folder that holds them"
    )


def _read_the_teachers_config(described: Any) -> None:
    """It is named by a path in mmdetection's repository, and may name weights itself."""
    if isinstance(name := described.get("teacher_config"), str | Path):
        teacher = read_config(find_config(str(name)), BuildOptions())
        described["teacher_config"] = {"model": teacher.model}


def _adapt_batch_norms(node: Any) -> None:
    """Make them run in one process, on a current torch. That changes no cost."""
    if isinstance(node, MutableMapping):
        if str(node.get("type")).endswith("BN") and node.get("eps") == 0:
            node["eps"] = _LEAST_EPSILON
        if node.get("type") == "MMSyncBN":  # unlike torch's, it needs a process group
            node["type"] = "BN"
            for key in ("group", "stats_mode"):
                node.pop(key, None)
        node = list(node.values())
    for item in node if isinstance(node, list | tuple) else ():
        _adapt_batch_norms(item)


_MMCV = "`conda install -c conda-forge mmcv`, or `mim install mmcv`"
_INSTALL = "Use `conda install -c conda-forge mmdet mmcv`, or `mim install mmdet`."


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


_MOST_BYTES = 1 << 21
_DETECTRON2S = re.compile(r"^\s*(from|import)\s+detectron2\b|\b_target_\b", re.MULTILINE)
_INHERITS_OR_HAS_A_SCOPE = r"^(_base_|default_scope)\s*[=:]"
# In each, the last sign is a model that is a plain mapping with a `type`.
_PYTHON = re.compile(
    rf"{_INHERITS_OR_HAS_A_SCOPE}|^with\s+read_base\(\)"
    r"""|^model\s*=\s*(dict\(|\{)[\s\S]*?(\btype\s*=|["']type["']\s*:)""",
    re.MULTILINE,
)
_YAML = re.compile(
    rf"{_INHERITS_OR_HAS_A_SCOPE}|^model:[ \r]*\n( .*\n)*? {{1,4}}type:", re.MULTILINE
)
_SIGNS = {".py": _PYTHON, ".yaml": _YAML, ".yml": _YAML}


def is_its_config(name: str) -> bool:
    path = os.path.expanduser(name)
    signs = _SIGNS.get(Path(path).suffix.lower())
    if signs is None or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            text = file.read(_MOST_BYTES).decode("utf-8-sig", "replace")
    except OSError:  # the family that takes what is left says why
        return False
    return bool(signs.search(text)) and not _DETECTRON2S.search(text)
