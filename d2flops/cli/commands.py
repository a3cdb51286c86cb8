"""What each command does. Each returns its result, and leaves the printing to `main`."""

import argparse
from pathlib import Path
from typing import NamedTuple, TextIO

from d2flops.cli.arguments import output_format
from d2flops.cli.team import Team
from d2flops.errors import InputError
from d2flops.files import read_json
from d2flops.render import (
    comparison_tables,
    remarks,
    render_comparison,
    render_diagnosis,
    render_report,
)
from d2flops.results import serialization
from d2flops.results.cost_data import ReportData

INTERRUPTED = 130
_COUNTING_FLAGS = ("data", "shape", "mode", "training", "set", "weights", "pretrained")


class Result(NamedTuple):
    text: str
    warnings: list[str]
    status: int = 0


def _is_saved_report(name: str) -> bool:
    return name.lower().endswith(".json")


def _saved_reports(name: str) -> list[ReportData]:
    saved = read_json(Path(name).expanduser())
    several = saved.get("reports") if isinstance(saved, dict) else None
    reports = [
        serialization.report_from_dict(one, name)
        for one in (several if isinstance(several, list) and several else [saved])
    ]
    for data in reports:
        data.method.setdefault("model", name)
    return reports


def _reports(
    arguments: argparse.Namespace, team: Team, messages: TextIO
) -> tuple[list[ReportData], int]:
    """One for each MODEL, read or counted, and the exit status. After Ctrl-C, those so far."""
    saved = {name: _saved_reports(name) for name in arguments.models if _is_saved_report(name)}
    names = [name for name in arguments.models if name not in saved]
    if not names:
        if flags := [flag for flag in _COUNTING_FLAGS if getattr(arguments, flag)]:
            raise InputError(f"--{flags[0]} cannot change a saved report. Name the model instead.")
        return [data for name in arguments.models for data in saved[name]], 0
    from d2flops.cli.plan import make_plan
    from d2flops.cli.reporting import count_subject

    plan = make_plan(arguments, names, team.local_rank)
    subjects, reports = iter(plan.subjects), []
    for name in arguments.models:
        if name in saved:
            reports += saved[name]
            continue
        reports.append(count_subject(next(subjects), plan, arguments, team, messages))
        if reports[-1].partial:
            return reports, INTERRUPTED
    return reports, 0


def cost(arguments: argparse.Namespace, team: Team, messages: TextIO) -> Result:
    """`analyze` and `compare`."""
    first, *others = arguments.models
    if arguments.command == "compare" and not others and not _is_saved_report(first):
        raise InputError("compare needs two or more models or reports. For one, use analyze.")
    reports, status = _reports(arguments, team, messages)
    if team.rank:
        return Result("", [], status)
    format = output_format(arguments)
    if len(reports) == 1:
        text = render_report(reports[0], format, getattr(arguments, "depth", 1), arguments.columns)
        return Result(text, remarks.warnings(reports[0]), status)
    text = render_comparison(reports, format, arguments.columns)
    return Result(text, comparison_tables.warnings(reports), status)


def unused(arguments: argparse.Namespace, team: Team, messages: TextIO) -> Result:
    from d2flops.cli.unused import diagnose_model

    data = diagnose_model(arguments, messages)
    text = render_diagnosis(data, output_format(arguments), arguments.columns)
    return Result(text, [], int(bool(data.breaks_ddp)))
