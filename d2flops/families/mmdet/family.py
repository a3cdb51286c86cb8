"""The mmdetection family: from a config to a model with its weights."""

import copy
import os
import sys
from collections.abc import Hashable, MutableMapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from torch import nn

from d2flops.errors import Error, InputError
from d2flops.families.building import building
from d2flops.families.checkpoints.reading import read_checkpoint
from d2flops.families.family import BuildOptions, Family
from d2flops.families.mmdet.config import cause_of, default_scope, read_config
from d2flops.families.mmdet.config_overrides import notes_on_overrides
from d2flops.families.mmdet.global_state import own_state, scope_of
from d2flops.families.mmdet.initial_weights import (
    clear_weights,
    initialise,
    published_weights,
    random_language_models,
)
from d2flops.families.mmdet.installation import import_mmdet
from d2flops.families.mmdet.recognition import is_its_config
from d2flops.families.mmdet.subject import Detector
from d2flops.families.mmdet.zoo import find_config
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
