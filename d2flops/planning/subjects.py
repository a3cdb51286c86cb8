"""Building the model that a `Model` names, or adopting the caller's own, as a `Subject`."""

import copy
from pathlib import Path

from torch import nn

from d2flops.errors import InputError
from d2flops.families import registry
from d2flops.families.family import BuildOptions
from d2flops.families.importing.stubs import stubbed
from d2flops.families.subject import Subject
from d2flops.guard.model_guard import refuse_if_sharded
from d2flops.planning.setups import run_setups
from d2flops.settings import Model, Settings
from d2flops.torch_utils.call import first_float_weight
from d2flops.torch_utils.devices import DeviceChoice, usable


def load_subject(
    model: Model,
    settings: Settings,
    devices: DeviceChoice,
    needs_values: bool = True,
    structure_only: bool = False,
    shares_its_setup: bool = False,
) -> Subject:
    """Run the model's setups, and build it. `BuildOptions` describes the options.

    `shares_its_setup` says that the setup was given for a whole comparison, and not for this model.
    """
    setups = run_setups(model)
    options = BuildOptions(
        overrides=model.overrides,
        weights=None if model.weights is None else Path(model.weights).expanduser(),
        trust_checkpoint=model.trust_checkpoint,
        pretrained=model.pretrained,
        needs_values=needs_values and not structure_only,
        random_means_capacity=settings.mode != "measured",
        is_timed=settings.latency,
        structure_only=structure_only,
        training=settings.training,
        seed=settings.seed,
        config_hooks=setups.config_hooks,
        keeps_stock_defaults=is_stock(model) and (shares_its_setup or not model.setup),
        devices=devices,
    )
    if not isinstance(model.source, str):
        return _adopt(model, settings, options)
    # With no setup, a model's own imports are its family's, as they would be in one program.
    family, _ = registry.family_named(model.source)
    with registry.libraries_as_set_up_by([family, *setups.owners]):
        return registry.build(model.source, options)


def structure_of(model: Model, settings: Settings) -> nn.Module:
    """Build the model for its modules and parameters alone, without data or weights."""
    with stubbed(model.stubs):
        return load_subject(model, settings, DeviceChoice("cpu"), structure_only=True).model


def is_stock(model: Model) -> bool:
    """Whether the model is named as one of its library's own baselines, such as a zoo model."""
    if not isinstance(model.source, str):
        return False
    family, name = registry.family_named(model.source)
    return family.is_stock(name)


def _adopt(model: Model, settings: Settings, options: BuildOptions) -> Subject:
    """The subject for the caller's own module. That is never changed, so a copy is what moves."""
    module = model.source
    if not isinstance(module, nn.Module):
        raise InputError(
            f"A model is a name, a d2flops.Model or a torch.nn.Module, not {type(module).__name__}."
        )
    if changes := [name for name in model.given if name in ("weights", "pretrained")]:
        raise registry.would_change(module, changes[0])
    refuse_if_sharded(module)
    if settings.device is not None:
        device = usable(settings.device)
        if device != first_float_weight(module).device:
            module = copy.deepcopy(module).to(device)
    return registry.adopt(module, options)
