"""Making flags from the declared settings, and reading the parsed flags back. It needs no torch.

A flag that the user did not give is absent from the parsed arguments, so that it can be told from
one that has its default value.
"""

import argparse
import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from d2flops.errors import InputError
from d2flops.parallel.launching import Cluster
from d2flops.results.saved import is_saved_report
from d2flops.setting_types import whole_number
from d2flops.settings import Model, Settings, declared

# How a library message names a setting: `data=`, `training=True` or `setup=["project:add_keys"]`.
_SETTING = re.compile(r'`(?P<name>\w+)=(?:True|\[?"?(?P<value>[\w.:]+)"?\]?)?`')


class Parser(argparse.ArgumentParser):
    """Takes no abbreviations, and reports a mistake in two lines."""

    def __init__(self, **options: Any) -> None:
        super().__init__(
            allow_abbrev=False,  # one that works today would break when a flag is added
            argument_default=argparse.SUPPRESS,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            **options,
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\nSee `{self.prog} --help`.\n")


def flag_type(parse: Any) -> Callable[[str], Any]:
    """An argparse `type` that shows the message of `parse`'s `InputError`."""

    def read(text: str) -> Any:
        try:
            return parse(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return read


POSITIVE, NATURAL = flag_type(whole_number(1).parse), flag_type(whole_number(0).parse)


def _flag(name: str) -> str:
    setting = declared(Model, Settings).get(name)
    return f"--{setting.flag if setting and setting.flag else name.replace('_', '-')}"


def add_setting_flags(parser: argparse.ArgumentParser, command: str) -> None:
    """Add a flag for each setting that the command takes, and --verbose."""
    for title, owner in {"model": Model, "settings": Settings}.items():
        group = parser.add_argument_group(title)
        for name, setting in declared(owner, command=command).items():
            flags = ["-n", _flag(name)] if name == "num_inputs" else [_flag(name)]
            add, help = partial(group.add_argument, *flags, dest=name), setting.help
            if setting.type.parse is None:
                help = f"do not {help}" if setting.default else help
                add(action="store_const", const=not setting.default, help=help)
                continue
            if setting.defaults and (default := setting.defaults.get(command, setting.default)):
                help += f" (default: {default})"
            add(
                action="append" if setting.type.join else "store",
                type=flag_type(setting.type.parse),
                metavar=setting.metavar,
                help=f"{help}; repeatable" if setting.type.join else help,
            )
    help = "show libraries' messages and tracebacks"
    group.add_argument("--verbose", action="store_true", default=False, help=help)


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several processes (torchrun needs none of these)").add_argument
    add("--num-gpus", type=POSITIVE, metavar="N", help="processes on each machine, GPU or not")
    add("--num-machines", type=POSITIVE, metavar="N")
    add("--machine-rank", type=NATURAL, metavar="N")
    add("--dist-url", metavar="URL", help="tcp://HOST:PORT of machine 0, where the machines meet")


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings whose flags were given, the model's too, as Python would be given them."""
    given = {}
    for name, setting in declared(Model, Settings).items():
        if name in arguments:
            value, join = getattr(arguments, name), setting.type.join
            given[name] = join(value) if join else value
    return given


def settings_of(arguments: argparse.Namespace) -> Settings:
    return Settings.for_command(arguments.command, given_settings(arguments))


def models_of(arguments: argparse.Namespace) -> list[Model]:
    """The named models. Each that is counted gets the model flags, and one of the --weights."""
    names, given = arguments.models, given_settings(arguments)
    shared = {name: value for name, value in given.items() if name in declared(Model)}
    # With saved reports alone, the flags go to those, for the library to refuse.
    counted = [n for n, name in enumerate(names) if not is_saved_report(name)] or range(len(names))
    files = given.get("weights", [None] * len(counted))
    if len(files) != len(counted):
        raise InputError(
            f"--weights was given {len(files)} times for {len(counted)} models. "
            "Give it once for each model, in their order."
        )
    weights = dict(zip(counted, files, strict=True))
    return [
        Model(name, **shared | {"weights": weights[n]}) if n in counted else Model(name)
        for n, name in enumerate(names)
    ]


def given_fields(kind: Any, arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, among those named by the fields of a `NamedTuple` class."""
    return {name: value for name, value in vars(arguments).items() if name in kind._fields}


def cluster_of(arguments: argparse.Namespace) -> Cluster:
    cluster = Cluster(**given_fields(Cluster, arguments))
    if cluster.size > 1 and cluster.machine_rank >= cluster.num_machines:
        raise InputError("--machine-rank counts from 0, so it must be below --num-machines.")
    if cluster.num_machines > 1 and cluster.dist_url == "auto" and "RANK" not in os.environ:
        raise InputError("Several machines need --dist-url tcp://HOST:PORT, naming machine 0.")
    return cluster


def in_users_terms(message: str, command: str) -> str:
    """Rewrite each setting in a library message as a flag, or for `table` as a file's key."""
    settings = declared(Model, Settings)

    def reworded(found: re.Match[str]) -> str:
        name, value = found["name"], found["value"]
        if name not in (*settings, *Cluster._fields, "sweep"):
            return found[0]
        if command != "table" or name not in settings:
            return f"{_flag(name)} {value}" if value else _flag(name)
        key, value = settings[name].key or name, "true" if found[0].endswith("True`") else value
        return f"`{key}: {value}`" if value else f"`{key}`"

    return _SETTING.sub(reworded, message)
