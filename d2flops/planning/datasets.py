"""Choosing each model's data: what the user named, the model's own loader, or a default."""

import os
from dataclasses import replace
from pathlib import Path

from d2flops.data import synthetic
from d2flops.data.catalog import DatasetNotHere
from d2flops.data.dataset import Dataset, Size, check_size
from d2flops.data.formats import load_dataset
from d2flops.errors import InputError
from d2flops.families.registry import family_named
from d2flops.families.subject import Subject
from d2flops.planning.mappers import loader_dataset
from d2flops.results.method import Fallback
from d2flops.settings import REPLACED_BY_A_LOADER, Model, Settings

_SIZE_OF_A_FRAME = (480, 640)


def with_data_of(model: Model, settings: Settings) -> Settings:
    """If the user named no data and the model is a training run's record, take that run's data."""
    if settings.data or settings.images or model.loader or not isinstance(model.source, str):
        return settings
    family, name = family_named(model.source)
    return replace(settings, data=family.data_of(name) or settings.data)


def dataset_before_building(
    models: list[Model], settings: Settings, has_hooks: bool
) -> Dataset | None:
    """Read the named dataset before any model is built, to fail early and take less memory.

    It returns None if there is none, or if it must wait: a setup function that takes the config
    (`has_hooks`) runs only as its model is built, and may be what registers the dataset.
    """
    replaced = [name for name in REPLACED_BY_A_LOADER if getattr(settings, name)]
    if replaced and all(model.loader is not None for model in models):
        raise InputError(
            f"`loader=` brings its own images, so `{replaced[0]}=` has no effect. Leave it out, or "
            "use `mapper=` to run the project's pipeline on other images."
        )
    if len(models) == 1 and settings.shape is None:
        settings = with_data_of(models[0], settings)
    may_be_registered = settings.data and not os.path.exists(os.path.expanduser(settings.data))
    return None if has_hooks and may_be_registered else _named_dataset(settings)


def datasets_for(
    models: list[Model],
    subjects: list[Subject],
    settings: Settings,
    shared: Dataset | None,
    needs_own_data: bool,
) -> list[Dataset]:
    """Each model's own loader, or else the dataset that all share, which may be read already."""
    datasets, as_images = [], any(model.mapper is not None or model.inputs for model in models)
    for model, subject in zip(models, subjects, strict=True):
        if model.loader is not None:
            config = subject.project_config()
            datasets.append(loader_dataset(model.loader, config, settings.training))
            continue
        shared = shared or _named_dataset(settings)
        if settings.sequence and shared is None:  # a video's frames have one size
            shared = scenes_at(_SIZE_OF_A_FRAME, settings)
        shared = shared or _default_dataset(subject, settings.training, as_images, needs_own_data)
        if shared.loader is not None and len(models) > 1:
            raise InputError(
                f"{model.name} has its own data loader. Pass `data=` or `shape=` to compare."
            )
        datasets.append(shared)
    if settings.batch_size > 1 and any(dataset.loader is not None for dataset in datasets):
        raise InputError(
            "A loader makes its own batches, so `batch_size=` has no effect. Set it in the loader, "
            "or pass `data=` or `shape=`."
        )
    return datasets


def _named_dataset(settings: Settings) -> Dataset | None:
    data = None if settings.data is None else os.fspath(settings.data)
    images = None if settings.images is None else Path(settings.images).expanduser()
    if settings.shape:
        check_size(settings.shape, "`shape=`")
    if images and data is None:
        raise InputError("`images=` goes with a dataset. Pass a folder of images as `data=`.")
    if data is not None:
        return load_dataset(data, images, wants_targets=settings.training)
    return scenes_at(settings.shape, settings) if settings.shape else None


def scenes_at(size: Size, settings: Settings) -> Dataset:
    """The data for a count at one size, where the user named none."""
    if settings.sequence:
        return synthetic.scenes_of_one_size(size, settings.num_inputs)
    return synthetic.one_scene(size)


def _default_dataset(
    subject: Subject, training: bool, as_images: bool, needs_own_data: bool
) -> Dataset:
    """The dataset that the model's config names, or else the built-in scenes."""
    why = Fallback.NO_DATA_GIVEN
    try:
        if (dataset := subject.own_dataset(training, as_images)) is not None:
            return dataset
        if needs_own_data:
            raise InputError("The config names no test dataset. Set one in it, or pass `data=`.")
    except DatasetNotHere:
        if needs_own_data:
            raise
        why = Fallback.DATASET_NOT_HERE
    dataset = synthetic.builtin_dataset()
    dataset.source = replace(dataset.source, fallback=why)
    return dataset
