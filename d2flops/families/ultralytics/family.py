"""The Ultralytics family: `ultralytics:NAME_OR_FILE`, and the objects that Ultralytics builds."""

import importlib.util
import os
import re
import sys
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from torch import nn

from d2flops.data.parsers import read_yaml
from d2flops.errors import InputError, require
from d2flops.families.family import BuildOptions, Family, building
from d2flops.families.importing.user_code import import_file_or_module
from d2flops.families.subject import Subject
from d2flops.families.ultralytics import checkpoints, config
from d2flops.families.ultralytics.offline import kept_offline
from d2flops.families.ultralytics.subject import YoloSubject
from d2flops.results.method import Weights

# Ultralytics takes these for its bundled models, or for one scale of a file.
_NAMED_LIKE_ITS_OWN = re.compile(r"(yolo(e-)?v?\d|rtdetr-).*\.(yaml|pt)")


def _is_a(model: Any, module: str, name: str) -> bool:
    """`isinstance` for a class of Ultralytics. Asked of every model, it imports nothing."""
    return isinstance(model, getattr(sys.modules.get(f"ultralytics.{module}"), name, ()))


class Ultralytics(Family):
    """YOLO, RT-DETR, YOLO-World and YOLOE, for all their tasks."""

    prefix = "ultralytics"
    libraries = ("ultralytics",)

    def owns(self, name: str) -> bool:
        path = Path(name).expanduser()
        if not os.path.isfile(path):
            return _NAMED_LIKE_ITS_OWN.fullmatch(path.name) is not None
        if path.suffix.lower() in config.SUFFIXES:
            with suppress(InputError):
                return config.describes_a_network(read_yaml(path))
        return path.suffix.lower() == ".pt" and checkpoints.is_a_pickled_network(path)

    def build(self, name: str, options: BuildOptions) -> Subject:
        is_pickled = name.lower().endswith(".pt")
        if is_pickled and not options.pretrained:
            checkpoints.require_trusted_file(Path(name).expanduser(), options.trust_checkpoint)
        if "ultralytics" not in sys.modules and importlib.util.find_spec("ultralytics"):
            import_file_or_module("ultralytics")  # which says what a fork's own imports lack
        require("ultralytics", name, "Run `pip install ultralytics`.")
        if is_pickled or options.pretrained:
            return _from_pickle(name, options)
        return _from_yaml(name, options)

    def adopt_for(self, model: nn.Module, options: BuildOptions) -> Subject | None:
        is_wrapped = _is_a(model, "engine.model", "Model")
        given: Any = model
        network = given.model if is_wrapped else model
        if is_wrapped and not isinstance(network, nn.Module):
            raise InputError(f"{network} is an exported model. Count its .pt or YAML file.")
        if not _is_a(network, "nn.tasks", "BaseModel"):
            return None
        own = {"imgsz": given.overrides.get("imgsz")} if is_wrapped else {}
        settings = config.RunSettings.among(own | options.keywords())
        # Calling a `YOLO` fuses it, and its trainer unfreezes it. Its bare network does neither.
        is_as_given = options.has_own_inputs or (options.training and not options.overrides)
        return YoloSubject(network, settings, options.training, is_as_given and not is_wrapped)

    def set_up_by(self, owners: Sequence[Hashable]) -> AbstractContextManager[Any]:
        """Stay offline, and prefer a fork in the working folder, as the fork's own scripts do.

        It is done for every model, since any user's code may be the first to import Ultralytics.
        """
        if os.path.isfile("ultralytics/nn/tasks.py") and sys.path[:1] != [os.getcwd()]:
            sys.path.insert(0, os.getcwd())
        return kept_offline()


def _from_yaml(name: str, options: BuildOptions) -> Subject:
    description, overrides = config.read_description(name), options.keywords()
    keys = config.keys_of(description)
    settings = config.RunSettings.among(overrides, sorted(keys))
    description |= {key: overrides[key] for key in keys & overrides.keys()}
    with building(options):
        subject = YoloSubject(config.build_network(name, description), settings, options.training)
    subject.notes = config.notes_on_scale(description)
    return subject


def _from_pickle(name: str, options: BuildOptions) -> Subject:
    settings = config.RunSettings.among(options.keywords())
    path = checkpoints.download(name) if options.pretrained else Path(name).expanduser()
    subject = YoloSubject(checkpoints.load_network(path), settings, options.training)
    subject.weights = Weights(str(path), trained=True)
    return subject
