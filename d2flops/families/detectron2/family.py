"""The detectron2 family: from a config to a model with its weights."""

import importlib.util
import re
import sys
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import nn

from d2flops.errors import explained, first_line, require
from d2flops.families.checkpoints.reading import read_checkpoint
from d2flops.families.detectron2.checkpoints import own_checkpoint, weights_not_loaded
from d2flops.families.detectron2.config import Config
from d2flops.families.detectron2.defaults import defaults_of
from d2flops.families.detectron2.downloads import downloads_allowed
from d2flops.families.detectron2.lazy_config import LazyConfigFile
from d2flops.families.detectron2.registries import notes_on_registries, registries_of
from d2flops.families.detectron2.subject import Detectron2Subject
from d2flops.families.detectron2.yacs_config import YacsConfig
from d2flops.families.detectron2.zoo import INSTALL, config_path
from d2flops.families.family import BuildOptions, Family, building
from d2flops.families.importing.user_code import import_failure
from d2flops.families.subject import Subject
from d2flops.guard.randomness import seed_everything
from d2flops.torch_utils.call import argument_names
from d2flops.torch_utils.devices import kept_on


class Detectron2(Family):
    """Builds a model from a config file, or from the name of a config in the model zoo."""

    libraries = ("detectron2", "torchvision")
    names_datasets = True
    order = 100  # nothing marks a config as detectron2's, so it gets those that no one else claims

    def owns(self, name: str) -> bool:
        return True

    def is_stock(self, name: str) -> bool:
        """True for a zoo name, never for a path: in a checkout, any config may be the user's."""
        return not Path(name).expanduser().is_file()

    def build(self, name: str, options: BuildOptions) -> Subject:
        path = config_path(name)
        require("detectron2", f"The config {path}", INSTALL)
        from detectron2.utils.file_io import PathManager

        PathManager.set_logging(False)  # its telemetry fails, and prints a traceback
        with downloads_allowed(options.pretrained):
            config = _load_config(path, options)
        skips_own_weights = options.weights or options.structure_only
        checkpoint = None if skips_own_weights else own_checkpoint(path, config, options)
        device = options.device(config.device, loads_weights=checkpoint is not None)
        seed_everything(next(s for s in (options.seed, config.seed, 0) if s is not None))
        with building(options, loads_weights=checkpoint is not None):
            subject: Subject = _BuiltFromConfig(path, config, device, options)
        if checkpoint is not None:
            subject.load(read_checkpoint(checkpoint, options.trust_checkpoint))
        elif config.weights and not skips_own_weights:
            subject.weights = weights_not_loaded(config)
        return subject

    def adopt(self, model: nn.Module) -> Subject | None:
        takes_dicts = "batched_inputs" in argument_names(model)
        if takes_dicts and importlib.util.find_spec("detectron2"):
            return Detectron2Subject(model, None)
        return None

    def isolated(self) -> AbstractContextManager[Any]:
        """A new `EventStorage`: the heads log to one in training, and fail if there is none."""
        events = sys.modules.get("detectron2.utils.events")
        return events.EventStorage() if events else nullcontext()

    def set_up_by(self, owners: Sequence[Hashable]) -> AbstractContextManager[Any]:
        return defaults_of(owners)


class _BuiltFromConfig(Detectron2Subject):
    """A model that we built. It may have stored the config's device, so `.to` cannot move it."""

    def __init__(
        self, path: Path, config: Config, device: torch.device, options: BuildOptions
    ) -> None:
        self._build = partial(_build_model, path, config, options)
        model, from_own_registries = self._build(device)
        super().__init__(model, config)
        self.changed_defaults = [*self.changed_defaults, *from_own_registries]
        self._built_on = device

    def move_to(self, device: torch.device) -> None:
        """Rebuild it if the expected device was wrong, as when the checkpoint did not match."""
        if device != self._built_on:
            model, _ = self._build(device)
            model.load_state_dict(self.model.state_dict())
            self.model = self.runnable = model
            self._built_on = device


def _build_model(
    path: Path, config: Config, options: BuildOptions, device: torch.device
) -> tuple[nn.Module, list[str]]:
    """The model, and a phrase for each of its classes that a project's own registry gave."""
    project = () if options.keeps_stock_defaults else options.setup_modules()
    advice = _advice_on_a_dump(path) if isinstance(config, LazyConfigFile) else ""
    with explained(f"Cannot build the model of {path}", advice, cause_of=_cause_of):
        with kept_on(device), downloads_allowed(options.pretrained), registries_of(project) as own:
            model = config.build_model(str(device)).to(device)
    return model, notes_on_registries(model, own)


def _load_config(path: Path, options: BuildOptions) -> Config:
    failure = f"Cannot load the config {path}"
    with explained(failure, cause_of=_cause_of):
        if not _is_lazy(path):
            return YacsConfig(path, options)
    with explained(failure, _advice_on_a_dump(path), cause_of=_cause_of):
        return LazyConfigFile(path, options)


def _is_lazy(path: Path) -> bool:
    """Whether it is a LazyConfig: a Python file, or YAML with a lower-case `model` key."""
    if path.suffix.lower() == ".py":
        return True
    with path.open("rb") as file:
        root = yaml.compose(file)
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("it is empty, or not a mapping of keys to values")
    return any(key.value == "model" for key, _ in root.value)


def _advice_on_a_dump(path: Path) -> str:
    """A sentence for the error of a LazyConfig that was dumped as YAML, or nothing."""
    if path.suffix.lower() == ".py":
        return ""
    return (
        "It is a dumped LazyConfig, and a dump cannot hold every Python object. "
        "Name the .py config that it came from, which is in the run's log.txt."
    )


def _cause_of(error: Exception) -> str:
    """Why a config did not load or build, with advice for the common causes."""
    cause = error.__cause__ if isinstance(error.__cause__, SyntaxError) else error
    if isinstance(cause, ImportError):
        return import_failure(cause)
    if isinstance(cause, yaml.reader.ReaderError):
        return f"the encoding of {cause.name} is not one that YAML allows. Save it as UTF-8"
    text = " ".join(str(cause).split()) if isinstance(cause, yaml.YAMLError) else first_line(cause)
    if isinstance(cause, SyntaxError) and re.search("utf-8|null bytes", text, re.IGNORECASE):
        return f"its encoding is not one that Python allows ({text}). Save it as UTF-8"
    if "registry!" in text:  # fvcore's error for a name that is not registered
        return f"{text.rstrip('.')}. A function named in `setup=` can register it"
    if isinstance(cause, AttributeError) and re.fullmatch(r"[A-Z][A-Z\d_]*", text):  # from yacs
        return (
            f"it reads the key {text}, which the config lacks. If the project adds it, pass that "
            "function in `setup=`. If not, it needs a newer detectron2: install its git main"
        )
    if "Non-existent config key" in text:
        key = text.strip("'").rpartition(" ")[2]
        if key in ("rows", "columns", "caption", "data"):
            return f"detectron2 has no key {key}. If this file is a table's, use `d2flops table`"
        return (
            f"detectron2 has no key {key}, which may change the model. If it does not, delete it. "
            "If a project adds it, pass its function, as in "
            '`setup=["detectron2.projects.point_rend:add_pointrend_config"]`'
        )
    return text[:400]
