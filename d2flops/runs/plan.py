"""From settings to a plan for each model: on which data, in which mode, on which device."""

import os
from dataclasses import dataclass
from pathlib import Path

from d2flops.data import synthetic
from d2flops.data.catalog import DatasetNotHere
from d2flops.data.formats import load_dataset
from d2flops.data.pictures import Dataset, check_size
from d2flops.errors import InputError
from d2flops.families.registry import family_named
from d2flops.families.subject import Subject
from d2flops.runs.distributed import Team
from d2flops.runs.settings import Mode, Model, Settings
from d2flops.runs.subjects import load_subject, run_setups
from d2flops.runtime.call import first_float_weight
from d2flops.runtime.devices import DeviceChoice


@dataclass(frozen=True)
class Plan:
    """All that is settled before one model runs."""

    model: Model
    subject: Subject
    settings: Settings
    dataset: Dataset
    mode: Mode
    #: Why that mode.
    reason: str
    #: False where only the fixed part of a count at capacity will be used.
    checks_the_bound: bool = True

    @property
    def seed(self) -> int:
        """The one that was asked for, or else the config's, or else 0."""
        return next(s for s in (self.settings.seed, self.subject.seed, 0) if s is not None)

    def method(self) -> dict[str, str]:
        """How a result was obtained, for people to read."""
        model, shape = self.model, self.settings.shape
        method = {"model": model.label or model.name}
        if model.label:
            method["source"] = model.name
        if model.overrides:
            method["overrides"] = " ".join(f"{k}={value}" for k, value in model.overrides.items())
        method["data"] = self.dataset.description + (f", at {shape[0]}x{shape[1]}" if shape else "")
        if self.subject.assumed_resizing and not shape:
            method["resizing"] = self.subject.assumed_resizing
        return method | {
            "weights": self.subject.weights.description,
            "run": f"on {first_float_weight(self.subject.model).device}, seed {self.seed}",
        }


def make_plans(
    models: list[Model], settings: Settings, team: Team, needs_own_data: bool = False
) -> list[Plan]:
    """Build the models, and give them all the same data and mode.

    With `needs_own_data`, the built-in scenes do not stand in for a config's missing dataset.
    """
    # Data is read before the models are built, to fail early. But a setup function that takes
    # the config runs only while its model is built, and may be what registers the dataset.
    waits_for_setup = any([run_setups(model) for model in models])
    dataset = None if waits_for_setup else _named_dataset(settings)
    needs_values = _may_be_measured(models[0], settings, dataset)
    devices = DeviceChoice(settings.device, team.local_rank if team.size > 1 else None)
    subjects = [load_subject(model, settings, devices, needs_values) for model in models]
    dataset = dataset or _named_dataset(settings)
    dataset = dataset or _default_dataset(subjects[0], settings.training, needs_own_data)
    if dataset.loader is not None and len(models) > 1:
        raise InputError(
            f"{models[0].name} has its own data loader. Pass `data=` or `shape=` to compare."
        )
    mode, reason = _choose_mode(subjects, settings, dataset)
    plans = []
    for model, subject in zip(models, subjects, strict=True):
        if isinstance(model.source, str):  # the caller's own module stays where it is
            subject.move_to(devices.device(mode == "measured", subject.device))
        plans.append(Plan(model, subject, settings, dataset, mode, reason))
    return plans


def _may_be_measured(first: Model, settings: Settings, dataset: Dataset | None) -> bool:
    """False if it is certain, before any model is built, that the count will be at capacity."""
    if settings.mode is not None:
        return settings.mode == "measured"
    if dataset is not None:
        return dataset.has_pixels
    if settings.data is not None:
        return True
    return isinstance(first.source, str) and family_named(first.source)[0].names_datasets


def _choose_mode(subjects: list[Subject], settings: Settings, dataset: Dataset) -> tuple[Mode, str]:
    if settings.mode is not None:
        return settings.mode, "as asked"
    if not dataset.has_pixels:
        return "capacity", "as there are no real images"
    untrained = [subject.weights for subject in subjects if not subject.weights.trained]
    if not untrained:
        return "measured", "as there are trained weights and real images"
    reason = "as there are no trained weights"
    if any(weights.from_user_code for weights in untrained):
        reason += " that d2flops loaded"
    return "capacity", reason + " for every model" * (len(subjects) > 1)


def _named_dataset(settings: Settings) -> Dataset | None:
    data = None if settings.data is None else os.fspath(settings.data)
    images = None if settings.images is None else Path(settings.images).expanduser()
    if settings.shape:
        check_size(settings.shape, "`shape=`")
    if images and data is None:
        raise InputError("`images=` goes with a dataset. Pass a folder of images as `data=`.")
    if data is not None:
        return load_dataset(data, images, wants_targets=settings.training)
    if settings.shape:
        return Dataset("one synthetic scene", [synthetic.scene(settings.shape, 0)])
    return None


def _default_dataset(subject: Subject, training: bool, needs_own_data: bool) -> Dataset:
    why = "no data was given"
    try:
        if (dataset := subject.own_dataset(training)) is not None:
            return dataset
        if needs_own_data:
            raise InputError("The config names no test dataset. Set one in it, or pass `data=`.")
    except DatasetNotHere:
        if needs_own_data:
            raise
        why = "the config's dataset is not here"
    dataset = synthetic.builtin_dataset()
    dataset.description += f", as {why}"
    return dataset
