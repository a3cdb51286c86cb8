"""What each command asks of the library. Each returns its text, and `main` prints it."""

import argparse
from dataclasses import fields
from typing import NamedTuple, TextIO

from d2flops.cli.arguments import output_format
from d2flops.cli.requests import models_of, settings_of
from d2flops.render import (
    comparison_tables,
    remarks,
    render_comparison,
    render_diagnosis,
    render_fit,
    render_report,
)
from d2flops.runs.by_name import cost_reports, require_several
from d2flops.runs.distributed import Team
from d2flops.runs.launching import INTERRUPTED
from d2flops.runs.settings import FitSettings


class Result(NamedTuple):
    """What a command prints, and its exit status."""

    text: str
    warnings: list[str]
    status: int = 0


def cost(arguments: argparse.Namespace, team: Team, messages: TextIO) -> Result:
    """`analyze` and `compare`."""
    models = models_of(arguments)
    if arguments.command == "compare":
        require_several(models)
    reports, interrupted = cost_reports(models, settings_of(arguments), team, messages)
    status, format = INTERRUPTED if interrupted else 0, output_format(arguments)
    if team.rank:
        return Result("", [], status)
    if len(reports) == 1:
        text = render_report(reports[0], format, getattr(arguments, "depth", 1), arguments.columns)
        return Result(text, remarks.warnings(reports[0]), status)
    text = render_comparison(reports, format, arguments.columns)
    return Result(text, comparison_tables.warnings(reports), status)


def fit(arguments: argparse.Namespace, team: Team, messages: TextIO) -> Result:
    asked = FitSettings(
        **{field.name: vars(arguments)[field.name] for field in fields(FitSettings)}
    )
    from d2flops.runs.fitting import fit_model  # it imports torch, so the flags are checked first

    (model,) = models_of(arguments)
    shared = argparse.Namespace(**vars(arguments) | {"batch_size": 1, "precision": "fp32"})
    data = fit_model(model, settings_of(shared), asked, messages)
    text = render_fit(data, output_format(arguments), arguments.columns)
    return Result(text, data.notes, int(not data.fits))


def unused(arguments: argparse.Namespace, team: Team, messages: TextIO) -> Result:
    from d2flops.runs.diagnosing import diagnose_on_data  # it imports torch

    (model,) = models_of(arguments)
    indices = [index for group in arguments.indices for index in group]
    data = diagnose_on_data(model, settings_of(arguments), indices=indices, terminal=messages)
    text = render_diagnosis(data, output_format(arguments), arguments.columns)
    return Result(text, [], int(bool(data.breaks_ddp)))
