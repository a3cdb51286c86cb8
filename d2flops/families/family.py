"""`Family`, which builds and recognises one library's models, and what a build needs."""

import ast
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from d2flops.data.dataset import Dataset
from d2flops.errors import InputError, UnknownNameError
from d2flops.families.subject import Subject
from d2flops.torch_utils.devices import DeviceChoice


@dataclass
class BuildOptions:
    """What the user asked of a model, and what the analysis will need of it."""

    #: Config keys or builder arguments. A value is a Python object, or text as it was typed.
    overrides: Mapping[str, Any] = field(default_factory=dict)
    #: A checkpoint that is loaded once the family has built the model.
    weights: Path | None = None
    trust_checkpoint: bool = False
    #: Download the model's published weights. Without this, download none.
    pretrained: bool = False
    #: False if only shapes will be used, so that weights need be neither fetched nor drawn.
    needs_values: bool = True
    #: The count will be in capacity mode unless trained weights are loaded.
    random_means_capacity: bool = False
    #: The model will be timed, and so run for real whatever the mode.
    is_timed: bool = False
    #: Only the modules are wanted, so not even a checkpoint that the config names is read.
    structure_only: bool = False
    training: bool = False
    #: The caller brings the inputs, and asks what the very call that they would make costs.
    has_own_inputs: bool = False
    #: None leaves it to the config, and else to 0.
    seed: int | None = None
    #: The user's setup functions that take a config, to call before its file is merged in.
    config_hooks: Sequence[Callable[[Any], Any]] = ()
    #: Lists the Python modules that the user's setups have brought in.
    setup_modules: Callable[[], Sequence[ModuleType]] = list
    #: The model is a baseline (`Family.is_stock`): undo others' changes to the library's keys.
    keeps_stock_defaults: bool = False
    devices: DeviceChoice = DeviceChoice("cpu")
    #: The data that the model will run on, if that was named and could be read beforehand.
    data: Dataset | None = None

    def expects_to_be_measured(self, loads_weights: bool = False) -> bool:
        """Whether it will run on real values. `loads_weights`: the family has a checkpoint."""
        has_weights = loads_weights or self.weights is not None or self.pretrained
        is_run = has_weights or self.is_timed or not self.random_means_capacity
        return self.needs_values and is_run

    def device(self, preferred: str | None = None, loads_weights: bool = False) -> torch.device:
        """Where the model is expected to run. `preferred` is the device that its config names."""
        return self.devices.device(self.expects_to_be_measured(loads_weights), preferred)

    def keywords(self) -> dict[str, Any]:
        """The overrides, with text such as "8" or "true" read as the value that it spells."""
        return {key: literal(value) for key, value in self.overrides.items()}


def literal(text: Any) -> Any:
    """The value that a text spells. Anything else stays as it is."""
    if not isinstance(text, str):
        return text
    try:
        return ast.literal_eval({"true": "True", "false": "False", "null": "None"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def unknown_key(key: str, hint: str) -> UnknownNameError:
    return UnknownNameError(f"The config has no key {key}.{hint or ' Check its spelling.'}")


def no_published_weights(name: str) -> InputError:
    return InputError(f"{name} has no published weights for `pretrained=True`. Use `weights=`.")


class _SkipRandomInit(TorchFunctionMode):
    """Fills weight matrices with a constant where they would get random numbers."""

    _DRAWS = frozenset({"normal_", "uniform_", "kaiming_normal_", "kaiming_uniform_"})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in self._DRAWS:
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, nn.Parameter) and tensor.ndim > 1:
                tensor.detach().fill_(1 / max(tensor.numel(), 1))
                return tensor
        return func(*args, **(kwargs or {}))


def building(options: BuildOptions, loads_weights: bool = False) -> AbstractContextManager[Any]:
    """A context to build in. If no real values are needed, it skips the slow random init."""
    return nullcontext() if options.expects_to_be_measured(loads_weights) else _SkipRandomInit()


class Family:
    """A library of models. Subclass it, and name the subclass in `d2flops.families` entry points.

    Every family is asked about every model, so only `build` may import the library.
    """

    #: Models are named `prefix:NAME`.
    prefix: str | None = None
    #: The packages whose versions a report states. The first holds the models' classes.
    libraries: Sequence[str] = ()
    #: Its configs may name a dataset, to be used when the user names none.
    names_datasets = False
    #: Families are asked in rising order. One that takes whatever is left over has a high number.
    order = 0

    def owns(self, name: str) -> bool:
        """Whether a file, or another name without a prefix, is one of this family's."""
        return False

    def is_stock(self, name: str) -> bool:
        """Whether it names a baseline, which a comparison's shared setup and mapper leave alone."""
        return False

    def data_of(self, name: str) -> str | None:
        """The path of the data that a training run's record names, if it is on this machine."""
        return None

    def build(self, name: str, options: BuildOptions) -> Subject | nn.Module:
        """Build a model from its name without the prefix, on the CPU or on `options.device()`.

        If it returns a bare module, the families are asked to `adopt` that.
        """
        raise NotImplementedError(f"{type(self).__name__} has no `build` method")

    def adopt(self, model: nn.Module) -> Subject | None:
        """The subject for a model that the user built, if it is one of this family's."""
        return None

    def adopt_for(self, model: nn.Module, options: BuildOptions) -> Subject | None:
        """Override this instead of `adopt` to apply `options.overrides` to a copy of the model."""
        return None if options.overrides else self.adopt(model)

    def isolated(self) -> AbstractContextManager[Any]:
        """A context for each run of any model, which keeps it out of the library's global state."""
        return nullcontext()

    def set_up_by(self, owners: Sequence[Hashable]) -> AbstractContextManager[Any]:
        """A context for users' setup code and for each build, of any family.

        It keeps one project's edits to the library's global defaults from another's model. An owner
        is a package, function or family that may have made edits. Within the context the defaults
        hold the edits of `owners` alone, and new edits belong to the last owner.
        """
        return nullcontext()
