"""From flags to a plan: which models, on which data, in which mode, on which device."""

import argparse
from dataclasses import dataclass

import torch

from d2flops.errors import InputError, first_line
from d2flops.sources.data import synthetic
from d2flops.sources.data.catalog import DatasetNotHere
from d2flops.sources.data.pictures import Dataset, check_size
from d2flops.sources.data.resolve import load_dataset
from d2flops.sources.models.resolve import load_subject
from d2flops.sources.models.subject import ModelOptions, Subject
from d2flops.sources.models.user_code import run_setup


@dataclass
class Plan:
    subjects: list[Subject]
    dataset: Dataset
    mode: str
    #: Why that mode.
    reason: str


def load_models(
    arguments: argparse.Namespace, names: list[str], structure_only: bool = False
) -> tuple[list[Subject], Dataset | None]:
    """The models, and the dataset if a flag names one. That is read first, to fail early."""
    if len(arguments.weights) not in (0, len(names)):
        raise InputError(
            f"--weights was given {len(arguments.weights)} times for {len(names)} models. "
            "Give it once for each model, in their order."
        )
    if arguments.weights and arguments.pretrained:
        raise InputError("--weights and --pretrained both name weights. Use one of them.")
    hooks = [hook for reference in arguments.setup for hook in run_setup(reference)]
    # A function that takes the config may be what registers the dataset.
    dataset = None if hooks or structure_only else _dataset_from_flags(arguments)
    if dataset is not None:
        lacks_pixels = not dataset.has_pixels
    else:  # only a config brings data of its own
        lacks_pixels = arguments.data is None and all(name.startswith("hf:") for name in names)
    at_capacity = arguments.mode == "capacity" or (arguments.mode is None and lacks_pixels)
    subjects = []
    for position, name in enumerate(names):
        options = ModelOptions(
            overrides=arguments.set,
            weights=arguments.weights[position] if arguments.weights else None,
            trust_checkpoint=arguments.trust_checkpoint,
            pretrained=arguments.pretrained,
            needs_values=not (at_capacity or structure_only),
            random_means_capacity=arguments.mode is None,
            structure_only=structure_only,
            training=arguments.training,
            seed=arguments.seed,
            config_hooks=hooks,
        )
        subjects.append(load_subject(name, options))
        if arguments.shape:
            subjects[-1].fix_shape(arguments.shape)
    return subjects, dataset or (None if structure_only else _dataset_from_flags(arguments))


def _dataset_from_flags(arguments: argparse.Namespace) -> Dataset | None:
    if arguments.shape:
        check_size(arguments.shape, "--shape")
    if arguments.images and not (arguments.data or "").lower().endswith(".json"):
        raise InputError(
            "--images goes with a COCO JSON as --data. Pass an image folder as --data."
        )
    if arguments.data is not None:
        return load_dataset(arguments.data, arguments.images, wants_targets=arguments.training)
    if arguments.shape:
        return Dataset("one synthetic scene", [synthetic.scene(arguments.shape, 0)])
    return None


def _default_dataset(subject: Subject, training: bool, insist: bool) -> Dataset:
    why = "no --data was given"
    try:
        if (dataset := subject.own_dataset(training)) is not None:
            return dataset
        if insist:
            raise InputError("The config names no test dataset. Set one in it, or pass --data.")
    except DatasetNotHere:
        if insist:
            raise
        why = "the config's dataset is not here"
    dataset = synthetic.builtin_dataset()
    dataset.description += f", as {why}"
    return dataset


def make_plan(
    arguments: argparse.Namespace,
    names: list[str],
    local_rank: int,
    insist_on_own_data: bool = False,
) -> Plan:
    subjects, dataset = load_models(arguments, names)
    dataset = dataset or _default_dataset(subjects[0], arguments.training, insist_on_own_data)
    if dataset.loader is not None and len(subjects) > 1:
        raise InputError(f"{names[0]} has its own data loader. Pass --data or --shape to compare.")
    if arguments.mode is not None:
        mode, reason = arguments.mode, "as asked"
    elif not dataset.has_pixels:
        mode, reason = "capacity", "as there are no real images"
    elif not all(subject.weights.trained for subject in subjects):
        mode, reason = (
            "capacity",
            "as there are no trained weights" + " for every model" * (len(names) > 1),
        )
    else:
        mode, reason = "measured", "as there are trained weights and real images"
    for subject in subjects:
        subject.device = str(_device(arguments.device, subject, mode, local_rank))
        subject.model.to(subject.device)
    return Plan(subjects, dataset, mode, reason)


def _device(asked: str | None, subject: Subject, mode: str, local_rank: int) -> torch.device:
    wanted = asked or subject.device or "cuda"
    if asked is None and (
        mode == "capacity" or (wanted.startswith("cuda") and not torch.cuda.is_available())
    ):
        return torch.device("cpu")
    try:
        if wanted == "cuda" and torch.cuda.is_available():
            torch.cuda.set_device(local_rank % torch.cuda.device_count())
        return torch.empty(0, device=wanted).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"Cannot use the device {wanted!r}: {first_line(error)[:120]}. Try --device cpu."
        ) from error


def method_of(subject: Subject, plan: Plan, arguments: argparse.Namespace) -> dict[str, str]:
    """How a result was obtained."""
    shape = f", at {subject.shape[0]}x{subject.shape[1]}" if subject.shape else ""
    overrides = " ".join(f"{key}={value}" for key, value in arguments.set)
    return {
        "model": subject.name,
        **({"overrides": overrides} if overrides else {}),
        "data": plan.dataset.description + shape,
        "weights": subject.weights.description,
        "run": f"on {subject.device}, seed {subject.seed}",
    }


def target_notes(subject: Subject, dataset: Dataset) -> list[str]:
    if subject.takes_targets and any(picture.things is None for picture in dataset.pictures):
        return ["The data has no annotations, so the ground truth was made up."]
    return []
