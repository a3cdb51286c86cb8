"""From settings to a plan for each model: on which data, in which mode, on which device."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from d2flops.data.dataset import Dataset
from d2flops.data.targets import Purpose
from d2flops.errors import InputError
from d2flops.families.importing.stubs import stubbed
from d2flops.families.registry import family_named
from d2flops.families.subject import Subject
from d2flops.parallel.distributed import World
from d2flops.planning.dataset_dicts import ImageFiles
from d2flops.planning.datasets import dataset_before_building, datasets_for
from d2flops.planning.mappers import build_mapper
from d2flops.planning.parts import choose_parts, part_of_each_module
from d2flops.planning.prompts import choose_prompts
from d2flops.planning.setups import run_setups
from d2flops.planning.subjects import is_stock, load_subject
from d2flops.results.method import DataKind, Method, MethodCodes, ModeReason, Prompt, digest
from d2flops.settings import Mode, Model, Settings, name_of
from d2flops.torch_utils.call import first_float_weight
from d2flops.torch_utils.devices import DeviceChoice


@dataclass(frozen=True)
class Plan:
    """All that is settled before one model runs."""

    model: Model
    subject: Subject
    settings: Settings
    dataset: Dataset
    mode: Mode
    #: Why that mode.
    reason: ModeReason
    #: The project's own, built, and where the images that it needs as files are written.
    mapper: Callable[[Any], Any] | None
    files: ImageFiles
    #: None unless the model is given text.
    prompt: Prompt | None = None
    shares_its_mode: bool = False
    #: False where only the fixed part of a count at capacity will be used.
    checks_the_bound: bool = True
    #: Memory and time are found in passes of their own.
    purpose: Purpose = "count"
    #: What an error calls it, if it is a row of a table.
    place: str = ""

    @property
    def seed(self) -> int:
        """The one that was asked for, or else the config's, or else 0."""
        return next(s for s in (self.settings.seed, self.subject.seed, 0) if s is not None)

    def method(self) -> Method:
        """How a result of this plan is obtained."""
        model, subject, source = self.model, self.subject, self.dataset.source
        shape, weights = self.settings.shape, subject.weights
        is_resized = not (shape or self.has_own_pipeline)
        path = os.path.realpath(source.name) if source.kind is DataKind.PATH else source.name
        loaded = "unknown" if weights.from_user_code else "loaded"
        return Method(
            model=model.name,
            label=model.label,
            overrides=dict(model.overrides),
            setup=list(map(name_of, model.setup)),
            changed_defaults=subject.changed_defaults,
            stubs=list(model.stubs),
            mapper="" if model.mapper is None else name_of(model.mapper),
            part_of=part_of_each_module(self.settings.parts or {}),
            data=source,
            shape=shape,
            prompt=self.prompt or (subject.fixed_prompt if self.dataset.loader is None else None),
            resizing=subject.assumed_resizing if is_resized else "",
            weights=weights,
            device=str(first_float_weight(subject.model).device),
            seed=self.seed,
            codes=MethodCodes(
                data_kind=source.kind.value,
                data_name=Path(source.name).name or Path(path).name,
                data_id=digest(path, source.split, source.sizes_only, shape),
                prompt_id=digest(self.prompt.texts) if self.prompt else "",
                weights_kind="random" if weights.description is None else loaded,
            ),
        )

    @property
    def has_own_pipeline(self) -> bool:
        """The project's code makes the inputs, and not the model's family."""
        return self.mapper is not None or self.dataset.loader is not None


@contextmanager
def planned(
    models: list[Model],
    settings: Settings,
    world: World,
    needs_own_data: bool = False,
    is_a_comparison: bool = False,
) -> Iterator[list[Plan]]:
    """Build the models, and give them all the same data and mode. Run the plans within the block.

    With `needs_own_data`, the built-in scenes do not stand in for a config's missing dataset.
    """
    if settings.latency and world.size > 1:
        raise InputError("`latency=True` times one process alone. Run it without the others.")
    shares_setup = is_a_comparison and all(model.setup == models[0].setup for model in models)
    models = _with_stock_baselines(models)
    devices = DeviceChoice(settings.device, world.local_rank if world.size > 1 else None)
    stubs = [name for model in models for name in model.stubs]
    has_mappers = any(model.mapper is not None for model in models)
    scratch = TemporaryDirectory(prefix="d2flops-") if has_mappers else nullcontext("")
    with scratch as folder, stubbed(stubs):
        has_hooks = any([run_setups(model).config_hooks for model in models])
        named = dataset_before_building(models, settings, has_hooks)
        needs_values = _may_be_measured(models[0], settings, named)
        subjects = [
            load_subject(model, settings, devices, needs_values, shares_its_setup=shares_setup)
            for model in models
        ]
        datasets = datasets_for(models, subjects, settings, named, needs_own_data)
        mode, reason = _choose_mode(subjects, settings, datasets)
        plans, files = [], ImageFiles(folder)
        prompts = choose_prompts(subjects, datasets, settings.prompt)
        for model, subject, dataset, prompt in zip(
            models, subjects, datasets, prompts, strict=True
        ):
            if isinstance(model.source, str):  # the caller's own module stays where it is
                subject.move_to(
                    devices.device(mode == "measured" or settings.latency, subject.device)
                )
            mapper = None
            if model.mapper is not None:
                mapper = build_mapper(model.mapper, subject.project_config(), settings.training)
            plans.append(
                Plan(
                    model,
                    subject,
                    settings,
                    dataset,
                    mode,
                    reason,
                    mapper,
                    files,
                    prompt,
                    len(models) > 1,
                )
            )
        choose_parts(subjects, settings.parts)
        yield plans


def _with_stock_baselines(models: list[Model]) -> list[Model]:
    """A mapper that a whole comparison was given is the project's, and not its baselines'."""
    shared = models[0].mapper
    if shared is None or any(model.mapper != shared for model in models):
        return models
    if all(map(is_stock, models)):
        return models
    return [replace(model, mapper=None) if is_stock(model) else model for model in models]


def _may_be_measured(first: Model, settings: Settings, dataset: Dataset | None) -> bool:
    """False if it is certain, before any model is built, that the count will be at capacity."""
    if settings.latency:
        return True
    if settings.mode is not None:
        return settings.mode == "measured"
    if dataset is not None:
        return dataset.has_pixels
    if settings.data is not None or first.loader is not None:
        return True
    return isinstance(first.source, str) and family_named(first.source)[0].names_datasets


def _choose_mode(
    subjects: list[Subject], settings: Settings, datasets: list[Dataset]
) -> tuple[Mode, ModeReason]:
    if settings.mode is not None:
        return settings.mode, ModeReason.ASKED
    if not all(dataset.has_pixels for dataset in datasets):
        return "capacity", ModeReason.NO_IMAGES
    untrained = [subject.weights for subject in subjects if not subject.weights.trained]
    if not untrained:
        return "measured", ModeReason.TRAINED_AND_REAL
    may_be_trained = any(weights.from_user_code for weights in untrained)
    return "capacity", ModeReason.NO_WEIGHTS_LOADED if may_be_trained else ModeReason.NO_WEIGHTS
