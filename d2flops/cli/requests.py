"""From parsed flags to the library's settings, and from its messages back to flags."""

import argparse
import os
import re
from dataclasses import fields
from typing import Any

from d2flops.errors import InputError
from d2flops.parallel.launching import Cluster
from d2flops.planning.saved import is_saved_report
from d2flops.settings import Model, Settings

_FLAG_OF_SETTING = {
    name: "--" + name.replace("_", "-")
    for name in """data images shape num_inputs skip_unreadable mode training device seed workers
    weights pretrained trust_checkpoint setup mapper loader prompt batch_size precision memory
    latency gpu_memory optimizer ddp sweep""".split()
} | {"overrides": "--set", "stubs": "--stub", "parts": "--part"}
# `data=`, `training=True`, `workers=1`, `mode="capacity"` or `setup=["project:add_keys"]`
_SETTING = re.compile(r'`(?P<name>\w+)=(?:True|\[?"?(?P<value>[\w.:]+)"?\]?)?`')


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that the command has a value for."""
    parts: dict[str, list[str]] = {}
    for name, modules in getattr(arguments, "part", None) or ():
        parts.setdefault(name, []).extend(modules)
    given = vars(arguments) | ({"parts": parts} if parts else {})
    return {field.name: given[field.name] for field in fields(Settings) if field.name in given}


def settings_of(arguments: argparse.Namespace) -> Settings:
    return Settings(**given_settings(arguments))


def models_of(arguments: argparse.Namespace) -> list[Model]:
    """The model flags apply to each model that is counted, and `--weights` to one each."""
    names = arguments.models
    # With saved reports alone the flags go to those, for the library to refuse.
    counted = [at for at, name in enumerate(names) if not is_saved_report(name)] or range(
        len(names)
    )
    if len(arguments.weights) not in (0, len(counted)):
        raise InputError(
            f"--weights was given {len(arguments.weights)} times for {len(counted)} models. "
            "Give it once for each model, in their order."
        )
    weights = dict(zip(counted, arguments.weights, strict=False))
    models = [Model(name) for name in names]
    for at in counted:
        models[at] = Model(
            names[at],
            weights=weights.get(at),
            pretrained=arguments.pretrained,
            trust_checkpoint=arguments.trust_checkpoint,
            overrides=dict(arguments.set),
            setup=arguments.setup,
            stubs=arguments.stub,
            mapper=arguments.mapper,
            loader=arguments.loader,
        )
    return models


def cluster_of(arguments: argparse.Namespace) -> Cluster:
    if "num_machines" not in arguments:
        return Cluster()
    url = None if arguments.dist_url == "auto" else arguments.dist_url
    if arguments.num_gpus * arguments.num_machines > 1:
        if arguments.machine_rank >= arguments.num_machines:
            raise InputError("--machine-rank counts from 0, so it must be below --num-machines.")
        if arguments.num_machines > 1 and url is None and "RANK" not in os.environ:
            raise InputError("Several machines need --dist-url tcp://HOST:PORT, naming machine 0.")
    return Cluster(arguments.num_gpus, arguments.num_machines, arguments.machine_rank, url)


def with_flags(message: str) -> str:
    """A library message, with each setting that it names written as a flag."""

    def flag(setting: re.Match[str]) -> str:
        if setting["name"] not in _FLAG_OF_SETTING:
            return setting[0]
        return " ".join(filter(None, (_FLAG_OF_SETTING[setting["name"]], setting["value"])))

    return _SETTING.sub(flag, message)


def with_keys(message: str) -> str:
    """The same, with each written as a key of a table's file."""

    def key(setting: re.Match[str]) -> str:
        name = "set" if setting["name"] == "overrides" else setting["name"]
        value = setting["value"] or ("true" if setting[0].endswith("True`") else "")
        return f"`{name}: {value}`" if value else f"`{name}`"

    return _SETTING.sub(key, message)
