"""Finding the family of a name or of a model, among ours and the installed plug-ins."""

import importlib
import importlib.metadata
import inspect
import os
import pkgutil
import sys
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from types import ModuleType
from typing import NamedTuple

import torch
from torch import nn

from d2flops.errors import InputError, first_line
from d2flops.families.checkpoints.reading import checkpoint_file, read_checkpoint
from d2flops.families.exported import FAMILY as EXPORTED
from d2flops.families.family import BuildOptions, Family
from d2flops.families.importing.known_kernels import with_known_kernels
from d2flops.families.plain.subject import PlainSubject
from d2flops.families.subject import Subject
from d2flops.guard.randomness import seed_everything
from d2flops.results.method import Weights
from d2flops.torch_utils.devices import cuda_on_cpu, made_current
from d2flops.torch_utils.wrappers import unwrapped

ENTRY_POINT_GROUP = "d2flops.families"


class _Installed(NamedTuple):
    """The families, in the order that they are asked."""

    families: list[Family]
    #: Why a plug-in did not load, by the name of its entry point.
    failures: dict[str, str]


def _built_in() -> Iterator[Family]:
    """The `FAMILY` of each module or package beside this file that defines one."""
    for found in pkgutil.iter_modules([os.path.dirname(__file__)]):
        module = importlib.import_module(f"{__package__}.{found.name}")
        if hasattr(module, "FAMILY"):
            yield module.FAMILY


def _plug_in(entry_point: importlib.metadata.EntryPoint) -> Family:
    loaded = entry_point.load()
    family = loaded() if isinstance(loaded, type) else loaded
    if not isinstance(family, Family):
        raise TypeError("it must be a subclass of d2flops.Family, or an instance of one")
    return family


@cache
def _installed() -> _Installed:
    """Load all families. A broken plug-in gives a warning, so that other models still work."""
    plug_ins, failures = [], {}
    for point in sorted(importlib.metadata.entry_points(group=ENTRY_POINT_GROUP), key=str):
        try:
            plug_ins.append(_plug_in(point))
        except Exception as error:
            failures[point.name] = (
                f"The model family {point.name!r} ({point.value}) does not load: "
                f"{first_line(error)}. Repair or uninstall its package."
            )
            warnings.warn(failures[point.name], stacklevel=1)
    return _Installed(sorted([*plug_ins, *_built_in()], key=lambda family: family.order), failures)


def add_families_in(module: ModuleType) -> None:
    """Install the families that a user's module defines, as if it were a plug-in's package."""
    families = _installed().families
    for cls in list(vars(module).values()):
        is_a_family = inspect.isclass(cls) and issubclass(cls, Family)
        if is_a_family and cls.__module__ == module.__name__ and cls not in map(type, families):
            families.insert(0, cls())
    families.sort(key=lambda family: family.order)


def family_named(name: str) -> tuple[Family, str]:
    """The family that builds a model, and the model's name without the prefix."""
    families, failures = _installed()
    prefix, colon, rest = name.partition(":")
    if colon and not os.path.exists(name):
        for family in families:
            if family.prefix == prefix:
                return (EXPORTED if EXPORTED.owns(rest) else family), rest
        if prefix in failures:
            raise InputError(failures[prefix])
    return next(family for family in families if family.owns(name)), name


def build(name: str, options: BuildOptions) -> Subject:
    """Build the model, and load its weights."""
    if options.weights is not None:
        checkpoint_file(options.weights)  # fail before the build
    family, own_name = family_named(name)

    def seeded_build() -> Subject | nn.Module:
        seed_everything(options.seed or 0)
        return family.build(own_name, options)

    with made_current(options.device()):
        subject = with_known_kernels(seeded_build)
    if isinstance(subject, nn.Module):
        subject = adopt(subject, replace(options, overrides={}), built_by=name)
    if not isinstance(subject, Subject):
        raise InputError(f"{type(family).__name__}.build must return a Subject or an nn.Module.")
    if options.weights is not None:
        subject.load(read_checkpoint(options.weights, options.trust_checkpoint))
    return subject


def adopt(
    model: nn.Module, options: BuildOptions | None = None, built_by: str = "the caller"
) -> Subject:
    """The subject for a model that the user built. Families see it without its wrappers."""
    inner, options = unwrapped(model), options or BuildOptions()
    subjects = (_adopted_by(family, inner, options) for family in _installed().families)
    subject = next(filter(None, subjects), None)
    if subject is None and options.overrides:
        raise would_change(model, "overrides")
    subject = subject or PlainSubject(inner)
    if subject.model is inner:  # and not a copy
        subject.runnable = model
    subject.weights = Weights(f"as {built_by} left them", from_user_code=True)
    return subject


def would_change(model: nn.Module, setting: str) -> InputError:
    return InputError(
        f"`{setting}=` would change the {type(model).__name__} that you built. Apply it yourself, "
        "or name the model for d2flops to build."
    )


def _adopted_by(family: Family, model: nn.Module, options: BuildOptions) -> Subject | None:
    """Ask one family. An error in a plug-in is only a warning, as the model may not be its own."""
    try:
        return family.adopt_for(model, options)
    except Exception as error:
        if type(family).__module__.startswith(f"{__package__}."):
            raise
        cause = f"{type(error).__name__}: {first_line(error)}"
        warnings.warn(
            f"{type(family).__name__}.adopt failed, and is ignored: {cause}", stacklevel=1
        )
        return None


@contextmanager
def isolated_libraries() -> Iterator[None]:
    """Enter every family's `isolated()`, since any model may hold layers of any library."""
    with ExitStack() as stack:
        for family in _installed().families:
            stack.enter_context(family.isolated())
        yield


@contextmanager
def libraries_as_set_up_by(owners: Sequence[Hashable]) -> Iterator[None]:
    """Enter every family's `set_up_by(owners)`, to run a project's code outside a model's run."""
    with ExitStack() as stack:
        for family in _installed().families:
            stack.enter_context(family.set_up_by(owners))
        if not torch.cuda.device_count():  # unlike `is_available`, it leaves CUDA unstarted
            stack.enter_context(cuda_on_cpu(hides_gpus=False))
        yield


def library_versions(model: nn.Module) -> dict[str, str]:
    """The versions of the libraries of each family whose classes the model is made of."""
    classes = {base for cls in set(map(type, model.modules())) for base in cls.__mro__}
    packages = {cls.__module__.partition(".")[0] for cls in classes}
    return {
        name: str(getattr(sys.modules[name], "__version__", "unknown"))
        for family in _installed().families
        if packages.intersection(family.libraries[:1])
        for name in family.libraries
        if name in sys.modules
    }
