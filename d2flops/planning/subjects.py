"""Making a `Subject` of each model: building or adopting it, and setting its parts and prompt."""

import copy
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from d2flops.data.dataset import Dataset
from d2flops.errors import InputError, UnknownNameError, suggestion
from d2flops.families import registry
from d2flops.families.family import BuildOptions
from d2flops.families.importing.stubs import stubbed
from d2flops.families.subject import Subject
from d2flops.guard.model_guard import refuse_if_sharded
from d2flops.planning.setups import run_setups
from d2flops.results.method import Prompt, PromptSource
from d2flops.settings import Model, Parts, Settings
from d2flops.torch_utils.call import first_float_weight
from d2flops.torch_utils.devices import DeviceChoice, usable
from d2flops.torch_utils.wrappers import bare_names


def load_subject(
    model: Model,
    settings: Settings,
    devices: DeviceChoice,
    needs_values: bool = True,
    structure_only: bool = False,
    shares_its_setup: bool = False,
    data: Dataset | None = None,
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
        setup_modules=setups.modules,
        keeps_stock_defaults=is_stock(model) and (shares_its_setup or not model.setup),
        devices=devices,
        data=data,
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


def choose_parts(subjects: Sequence[Subject], parts: Parts | None) -> None:
    """Change each subject's anatomy for the modules that it has. One that none has is an error."""
    if parts is None:
        return
    part_of = part_of_each_module(parts)
    spellings = [_spellings(subject) for subject in subjects]
    known = {name for names in spellings for name in names}
    for module in sorted(part_of.keys() - known):
        hint = suggestion(module, known) or " A report's table of modules has the names."
        raise UnknownNameError(f"`parts=` names {module!r}, but there is no such module.{hint}")
    for subject, names in zip(subjects, spellings, strict=True):
        own: dict[str, list[str]] = {}
        for module, part in part_of.items():
            if module in names:
                own.setdefault(part, []).extend(names[module])
        subject.anatomy = subject.anatomy.with_parts(own)


def part_of_each_module(parts: Parts) -> dict[str, str]:
    return {module: part for part, modules in parts.items() for module in modules}


def _spellings(subject: Subject) -> dict[str, list[str]]:
    """Map any name of a module to all its names without wrappers, as it may have two parents."""
    bare = bare_names(subject.runnable)
    by_module: dict[int, list[str]] = {}
    spellings = {}
    for name, module in subject.runnable.named_modules(remove_duplicate=False):
        names = spellings[name] = by_module.setdefault(id(module), [])
        names.append(bare[name])
        spellings[bare[name]] = names
    return spellings


def choose_prompts(
    subjects: Sequence[Subject], datasets: Sequence[Dataset], asked: Sequence[str] | None
) -> list[Prompt | None]:
    """Give each subject its prompt. A model that takes none, or that has a loader, gets None."""
    prompts = [
        _prompt_for(subject, dataset, asked)
        if subject.takes_prompt and dataset.loader is None
        else None
        for subject, dataset in zip(subjects, datasets, strict=True)
    ]
    if asked and not any(prompts):
        if any(subject.takes_prompt for subject in subjects):
            raise InputError("A loader brings its own text, so `prompt=` has no effect. Remove it.")
        who = "This model takes no" if len(subjects) == 1 else "None of these models takes a"
        raise InputError(f"{who} text prompt, so `prompt=` has no effect. Leave it out.")
    for subject, prompt in zip(subjects, prompts, strict=True):
        if prompt is not None:
            subject.set_prompt(prompt.texts)
    return prompts


def _prompt_for(subject: Subject, dataset: Dataset, asked: Sequence[str] | None) -> Prompt:
    if asked:
        return Prompt(tuple(asked), PromptSource.USER)
    if subject.own_prompt:
        return Prompt(tuple(subject.own_prompt), PromptSource.MODEL)
    if dataset.categories:
        return Prompt(tuple(dataset.categories), PromptSource.DATA)
    return Prompt(("object",), PromptSource.DEFAULT)
