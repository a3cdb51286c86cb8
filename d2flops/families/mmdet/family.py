"""The mmdetection family: recognising a config, importing mmdet and building the model."""

import copy
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from d2flops.errors import InputError, MissingDependencyError, explained, first_line, require
from d2flops.families.checkpoints.reading import read_checkpoint
from d2flops.families.family import BuildOptions, Family, building
from d2flops.families.mmdet import checkpoints, config
from d2flops.families.mmdet.global_state import own_state, scope_of
from d2flops.families.mmdet.offline import kept_offline
from d2flops.families.mmdet.subject import Detector
from d2flops.families.mmdet.zoo import find_config, package_folder
from d2flops.families.subject import Subject
from d2flops.guard.randomness import seed_everything
from d2flops.results.method import Weights
from d2flops.torch_utils.devices import kept_on

_LEAST_EPSILON = 1e-30
_MMCV = "`conda install -c conda-forge mmcv`, or `mim install mmcv`"
_INSTALL = "Use `conda install -c conda-forge mmdet mmcv`, or `mim install mmdet`."

_MOST_BYTES = 1 << 21
_DETECTRON2S = re.compile(r"^\s*(from|import)\s+detectron2\b|\b_target_\b", re.MULTILINE)
# Signs of a config in a file's text: a base, a scope, or a model that is a mapping with a `type`.
_INHERITS_OR_HAS_A_SCOPE = r"^(_base_|default_scope)\s*[=:]"
_PYTHON = re.compile(
    rf"{_INHERITS_OR_HAS_A_SCOPE}|^with\s+read_base\(\)"
    r"""|^model\s*=\s*(dict\(|\{)[\s\S]*?(\btype\s*=|["']type["']\s*:)""",
    re.MULTILINE,
)
_YAML = re.compile(
    rf"{_INHERITS_OR_HAS_A_SCOPE}|^model:[ \r]*\n( .*\n)*? {{1,4}}type:", re.MULTILINE
)
_SIGNS = {".py": _PYTHON, ".yaml": _YAML, ".yml": _YAML}


class MMDetection(Family):
    """Config files, the names of bundled configs, and detectors that the user built."""

    prefix = "mmdet"
    libraries = ("mmdet", "mmcv", "mmengine")
    names_datasets = True

    def owns(self, name: str) -> bool:
        """Judge by the file's text, since loading a config runs it."""
        path = os.path.expanduser(name)
        signs = _SIGNS.get(Path(path).suffix.lower())
        if signs is None or not os.path.isfile(path):
            return False
        try:
            with open(path, "rb") as file:
                text = file.read(_MOST_BYTES).decode("utf-8-sig", "replace")
        except OSError:  # the family that takes all other files reports it
            return False
        return bool(signs.search(text)) and not _DETECTRON2S.search(text)

    def is_stock(self, name: str) -> bool:
        return not os.path.isfile(os.path.expanduser(name))

    def build(self, name: str, options: BuildOptions) -> Subject:
        _import_mmdet(f"The mmdetection config {name}")
        path = find_config(name)
        cfg = config.read_config(path, options)
        checkpoint = checkpoints.published_weights(path, options)
        seed = (cfg.get("randomness") or {}).get("seed")
        seed_everything(next(s for s in (options.seed, seed, 0) if s is not None))
        model = _build_model(path, cfg, options)
        subject = Detector(model, cfg, only_predicts=not options.training)
        subject.seed, subject.takes_overrides = seed, True
        subject.may_download = options.pretrained
        subject.notes = [*subject.notes, *config.notes_on_overrides(options.overrides)]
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

    with explained(f"Cannot build the model of {path}", cause_of=partial(_cause_in_a_build, cfg)):
        model_cfg = copy.deepcopy(cfg.model)
        if "data_preprocessor" in cfg:  # as mmengine's runner does
            model_cfg.setdefault("data_preprocessor", cfg.data_preprocessor)
        _read_the_teachers_config(model_cfg)
        _adapt_batch_norms(model_cfg)
        pretrained = checkpoints.clear_weights(model_cfg)
        with (
            own_state(config.default_scope(cfg)),
            kept_on(options.device()),
            building(options),
            checkpoints.random_language_models(),
            kept_offline(options.pretrained),
        ):
            model = MODELS.build(model_cfg)
            if options.expects_to_be_measured() and hasattr(model, "init_weights"):
                checkpoints.initialise(model, pretrained)
    if not hasattr(model, "test_step"):
        raise InputError(f"The model of {path} is a {type(model).__name__}, and not a detector.")
    model.train()  # a backbone applies `norm_eval`, and some `frozen_stages`, only there
    return model


def _cause_in_a_build(cfg: Any, error: Exception) -> str:
    """Why a build failed. For a text encoder's files, transformers would blame the network."""
    name = (cfg.model.get("language_model") or {}).get("name")
    if not name or not isinstance(error, OSError) or str(name) not in str(error):
        return config.cause_of(error)
    return (
        f"its text encoder's config and tokenizer are not on this machine. Run `hf download {name} "
        "config.json tokenizer.json tokenizer_config.json`, or name a folder that holds them"
    )


def _read_the_teachers_config(model_cfg: Any) -> None:
    """Inline the config of a distilled model's teacher, so that its checkpoints are cleared too."""
    if isinstance(name := model_cfg.get("teacher_config"), str | Path):  # a bundled config's path
        teacher = config.read_config(find_config(str(name)), BuildOptions())
        model_cfg["teacher_config"] = {"model": teacher.model}


def _adapt_batch_norms(model_cfg: Any) -> None:
    """Make batch norms run in one process, on a current torch. That changes no cost."""
    for _, node in config.mappings_in(model_cfg):
        if str(node.get("type")).endswith("BN") and node.get("eps") == 0:
            node["eps"] = _LEAST_EPSILON
        if node.get("type") == "MMSyncBN":  # unlike torch's, it needs a process group
            node["type"] = "BN"
            for key in ("group", "stats_mode"):
                node.pop(key, None)


def _import_mmdet(purpose: str) -> None:
    """Import mmdet 3, or say how to mend its installation. `purpose` is what needs it."""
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
        raise MissingDependencyError(_version_conflict(error)) from error
    except ImportError as error:
        lacks_operators = "_ext" in str(error) or error.name == "mmcv"
        fix = f"It needs mmcv with operators that are compiled for this torch: use {_MMCV}."
        raise MissingDependencyError(
            f"Cannot import mmdet: {first_line(error)}. {fix if lacks_operators else _INSTALL}"
        ) from error


def _version_conflict(error: AssertionError) -> str:
    """The message for mmdet's check of the versions of mmcv and mmengine, which failed."""
    version = getattr(sys.modules.get("mmcv"), "__version__", "")
    if "MMCV" not in str(error) or not version.startswith("2.2."):
        return f"Cannot import mmdet: {first_line(error)}"
    return (
        f"mmdet refuses mmcv {version} by its number alone, though they work together. Set "
        f"mmcv_maximum_version = '2.3.0' in {package_folder('mmdet')}/__init__.py, or install "
        "mmcv 2.1."
    )
