"""What each command asks of the library. Each returns its text, and `main` prints it."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple, TextIO

from d2flops.api import cost_reports, require_several
from d2flops.cli.arguments import output_format
from d2flops.cli.requests import given_settings, models_of, settings_of
from d2flops.errors import InputError
from d2flops.files import check_is_no_input
from d2flops.parallel.distributed import World
from d2flops.parallel.launching import INTERRUPTED
from d2flops.planning.saved import Reports
from d2flops.render.document import Detail
from d2flops.render.formats import render, warnings_of
from d2flops.results.table_data import ComparisonData
from d2flops.settings import FitSettings
from d2flops.tables.sweeps import sweep_reports


class Result(NamedTuple):
    """What a command prints, and its exit status."""

    text: str
    warnings: list[str]
    status: int = 0


def cost(arguments: argparse.Namespace, world: World, messages: TextIO) -> Result:
    """`analyze` and `compare`."""
    models, settings = models_of(arguments), settings_of(arguments)
    if arguments.command == "compare":
        require_several(models)
    if sweeps := getattr(arguments, "sweep", None):
        if len(sweeps) > 1:
            raise InputError(
                "--sweep varies one key. For several, list the rows in `d2flops table`."
            )
        _refuse_detail(arguments)
        key, values = sweeps[0]
        found = sweep_reports(models[0], settings, key, values, world, messages)
    else:
        found = cost_reports(models, settings, world, messages)
    return (
        Result("", [], INTERRUPTED * found.interrupted) if world.rank else _shown(found, arguments)
    )


def table(arguments: argparse.Namespace, world: World, messages: TextIO) -> Result:
    from d2flops.tables.table_file import read_table_file  # these import parsers
    from d2flops.tables.table_reports import files_read, table_reports

    file = read_table_file(Path(arguments.models[0]).expanduser(), given_settings(arguments))
    if arguments.output is not None:
        check_is_no_input(arguments.output, files_read(file))
    return _shown(table_reports(file, messages), arguments)


def _shown(found: Reports, arguments: argparse.Namespace) -> Result:
    reports, interrupted, layout = found
    status, format = INTERRUPTED * interrupted, output_format(arguments)
    if len(reports) == 1 and layout is None:
        text = render(reports[0], format, _detail(arguments), arguments.columns)
        return Result(text, warnings_of(reports[0]), status)
    _refuse_detail(arguments)
    text = render(ComparisonData(reports, layout), format, None, arguments.columns)
    return Result(text, warnings_of(ComparisonData(reports, layout)), status)


def _detail(arguments: argparse.Namespace) -> Detail:
    return Detail(
        **{name: value for name, value in vars(arguments).items() if name in Detail._fields}
    )


def _refuse_detail(arguments: argparse.Namespace) -> None:
    if _detail(arguments).by_operator or _detail(arguments).by_layer:
        raise InputError(
            "--by-operator and --by-layer are for one model. For several, the HTML page has both."
        )


def fit(arguments: argparse.Namespace, world: World, messages: TextIO) -> Result:
    asked = FitSettings(
        **{field.name: vars(arguments)[field.name] for field in fields(FitSettings)}
    )
    from d2flops.passes.fit.answer import (
        fit_model,  # it imports torch, so the flags are checked first
    )

    (model,) = models_of(arguments)
    shared = argparse.Namespace(**vars(arguments) | {"batch_size": 1, "precision": "fp32"})
    data = fit_model(model, settings_of(shared), asked, messages)
    text = render(data, output_format(arguments), None, arguments.columns)
    return Result(text, warnings_of(data), int(not data.fits))


def unused(arguments: argparse.Namespace, world: World, messages: TextIO) -> Result:
    from d2flops.passes.unused.diagnosis import diagnose_on_data  # it imports torch

    (model,) = models_of(arguments)
    indices = [index for group in arguments.indices for index in group]
    data = diagnose_on_data(model, settings_of(arguments), indices=indices, terminal=messages)
    text = render(data, output_format(arguments), None, arguments.columns)
    return Result(text, [], int(bool(data.breaks_ddp)))
