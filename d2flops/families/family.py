"""The protocol that a family of models implements."""

import ast
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from d2flops.families.subject import Subject
from d2flops.torch_utils.devices import DeviceChoice


@dataclass
class BuildOptions:
    """What the user asked of a model, and what the run will need of it."""

    #: Config keys or builder arguments. A value is a Python object, or text as it was typed.
    overrides: Mapping[str, Any] = field(default_factory=dict)
    #: A checkpoint that is loaded once the family has built the model.
    weights: Path | None = None
    trust_checkpoint: bool = False
    #: Download the model's published weights. Without this, download none.
    pretrained: bool = False
    #: False if only shapes will be used, so that weights need be neither fetched nor drawn.
    needs_values: bool = True
    #: The count will be at capacity unless trained weights turn up.
    random_means_capacity: bool = False
    #: The model will be timed, and so run for real whatever the mode.
    is_timed: bool = False
    #: Not even a checkpoint that a config names is read.
    structure_only: bool = False
    training: bool = False
    #: The caller brings the inputs, and asks what the very call that they would make costs.
    has_own_inputs: bool = False
    #: None leaves it to the config, and else to 0.
    seed: int | None = None
    #: The user's setup functions that take a config, to call before its file is merged in.
    config_hooks: Sequence[Callable[[Any], Any]] = ()
    #: The setup is another model's, so its changes to the library's own keys are undone.
    keeps_stock_defaults: bool = False
    devices: DeviceChoice = DeviceChoice("cpu")

    def expects_to_be_measured(self, loads_weights: bool = False) -> bool:
        """`loads_weights` says that the family has a checkpoint of its own for the model."""
        has_weights = loads_weights or self.weights is not None or self.pretrained
        is_run = has_weights or self.is_timed or not self.random_means_capacity
        return self.needs_values and is_run

    def device(self, preferred: str | None = None, loads_weights: bool = False) -> torch.device:
        """Where the model is expected to run. `preferred` is the device that its config names."""
        return self.devices.device(self.expects_to_be_measured(loads_weights), preferred)

    def keywords(self) -> dict[str, Any]:
        """The overrides, with text such as "8" or "true" read as the value that it spells."""
        return {
            key: _literal(value) if isinstance(value, str) else value
            for key, value in self.overrides.items()
        }


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False", "null": "None"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


class Family:
    """A library of models. Subclass it, and name the subclass in `d2flops.families` entry points.

    Every count asks every family, so only `build` may import the library.
    """

    #: Models are named `prefix:NAME`.
    prefix: str | None = None
    #: The packages whose versions a report states. The first is where its classes come from.
    libraries: Sequence[str] = ()
    #: Its configs may name a dataset, to be used when the user names none.
    names_datasets = False
    #: Families are asked in rising order. One that takes whatever is left over has a high number.
    order = 0

    def owns(self, name: str) -> bool:
        """Whether a file, or another name without a prefix, is one of this family's."""
        return False

    def is_stock(self, name: str) -> bool:
        """Whether a name is a baseline, which the flags of a project beside it must not change."""
        return False

    def build(self, name: str, options: BuildOptions) -> Subject | nn.Module:
        """Build a model from its name without the prefix, on the CPU or on `options.device()`.

        A bare module is treated as one that the user built.
        """
        raise NotImplementedError(f"{type(self).__name__} has no `build` method")

    def adopt(self, model: nn.Module) -> Subject | None:
        """The subject for a model that the user built, if it is one of this family's."""
        return None

    def adopt_for(self, model: nn.Module, options: BuildOptions) -> Subject | None:
        """In the place of `adopt`, for a family that counts a changed copy of the user's model.

        Only such a family can take `options.overrides`.
        """
        return None if options.overrides else self.adopt(model)

    def isolated(self) -> AbstractContextManager[Any]:
        """Entered around each run of any model, to keep it out of the library's global state."""
        return nullcontext()

    def set_up_by(self, owners: Sequence[Hashable]) -> AbstractContextManager[Any]:
        """Entered around users' setup code, and around each build, of any family.

        Meanwhile the library's global defaults have the changes of these owners and of no other.
        Any new change is the last one's.
        """
        return nullcontext()
