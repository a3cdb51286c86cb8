"""From a `Model` to a built subject."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from d2flops.errors import InputError
from d2flops.families import registry
from d2flops.families.base import BuildOptions
from d2flops.families.subject import Subject
from d2flops.families.user_code import run_setup
from d2flops.runs.settings import Model, Settings
from d2flops.runtime.call import first_float_weight
from d2flops.runtime.devices import DeviceChoice, usable
from d2flops.runtime.sharding import refuse_if_sharded


def run_setups(model: Model) -> list[Callable[[Any], Any]]:
    """Returns the functions that wait for a config."""
    return [hook for setup in model.setup for hook in run_setup(setup)]


def load_subject(
    model: Model,
    settings: Settings,
    devices: DeviceChoice,
    needs_values: bool = True,
    structure_only: bool = False,
) -> Subject:
    hooks = run_setups(model)
    if not isinstance(model.source, str):
        return _adopt(model, settings)
    options = BuildOptions(
        overrides=model.overrides,
        weights=None if model.weights is None else Path(model.weights).expanduser(),
        trust_checkpoint=model.trust_checkpoint,
        pretrained=model.pretrained,
        needs_values=needs_values and not structure_only,
        random_means_capacity=settings.mode is None,
        structure_only=structure_only,
        training=settings.training,
        seed=settings.seed,
        config_hooks=hooks,
        devices=devices,
    )
    return registry.build(model.source, options)


def _adopt(model: Model, settings: Settings) -> Subject:
    """The caller's own module is never changed, so a copy of it goes to another device."""
    module = model.source
    if not isinstance(module, nn.Module):
        raise InputError(
            f"A model is a name, a d2flops.Model or a torch.nn.Module, not {type(module).__name__}."
        )
    if changes := model.changes():
        raise InputError(
            f"`{changes[0]}=` would change the {model.name} that you built. Apply it yourself, "
            "or name the model for d2flops to build."
        )
    refuse_if_sharded(module)
    if settings.device is not None:
        device = usable(settings.device)
        if device != first_float_weight(module).device:
            module = copy.deepcopy(module).to(device)
    return registry.adopt(module)
