"""From a `Model` to a built subject, on its device."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from d2flops.errors import InputError, first_line
from d2flops.families import registry
from d2flops.families.base import BuildOptions
from d2flops.families.subject import Subject
from d2flops.families.user_code import run_setup
from d2flops.runs.distributed import Team
from d2flops.runs.settings import Model, Settings
from d2flops.runtime.call import first_float_weight


def run_setups(model: Model) -> list[Callable[[Any], Any]]:
    """Returns the functions that wait for a config."""
    return [hook for setup in model.setup for hook in run_setup(setup)]


def load_subject(
    model: Model, settings: Settings, needs_values: bool = True, structure_only: bool = False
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
    if settings.device is not None:
        device = _usable(str(settings.device))
        if device != first_float_weight(module).device:
            module = copy.deepcopy(module).to(device)
    return registry.adopt(module)


def move_to_device(subject: Subject, settings: Settings, mode: str, team: Team) -> None:
    """Unless a device was asked for: the CPU at capacity, and else a GPU if there is one."""
    wanted = str(settings.device or subject.device or "cuda")
    has_gpu = torch.cuda.is_available()
    if settings.device is None and (
        mode == "capacity" or (wanted.startswith("cuda") and not has_gpu)
    ):
        wanted = "cpu"
    if wanted == "cuda" and has_gpu and team.size > 1:
        torch.cuda.set_device(team.local_rank % torch.cuda.device_count())
    subject.runnable.to(_usable(wanted))


def _usable(device: str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f'Cannot use the device {device!r}: {first_line(error)[:120]}. Try `device="cpu"`.'
        ) from error
