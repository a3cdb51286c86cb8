"""The flags and the table of the sweep*.py scripts, which each count one library's stock models.

A script exits with 1 if a model that can be built fails, or has an uncounted operator that its
`Case` does not explain.
"""

import argparse
import gc
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import d2flops
from d2flops.cli.console import quiet
from d2flops.errors import first_line
from d2flops.setting_types import parse_shape


class Case(NamedTuple):
    """One model to count, with its settings."""

    model: d2flops.Model
    #: None leaves the size to the model's family.
    shape: tuple[int, int] | None = None
    #: Further settings of `d2flops.count`.
    settings: Mapping[str, Any] = {}
    #: Why an operator of this model is uncounted, by the operator's name.
    explained: Mapping[str, str] = {}


def _row(case: Case, options: argparse.Namespace) -> tuple[str, bool]:
    """Count a model, and return the table cells after its name and whether it failed."""
    try:
        with quiet(verbose=False):
            report = d2flops.count(
                case.model,
                "d2flops_synthetic",
                num_inputs=1,
                shape=case.shape and (options.shape or case.shape),
                mode=options.mode,
                training=options.training,
                estimate=False,
                **case.settings,
            )
    except d2flops.Error as error:
        if str(error).startswith(("Cannot build", "Cannot load")):
            return f"| | | cannot be built: {first_line(error).split(': ', 1)[-1]}", False
        return f"| | | FAILED: {error}", True
    notes = [] if case.shape else [f"at {size}" for size in report.to_dict()["input_sizes"]]
    notes += [
        f"uncounted: {operator} ({case.explained.get(operator, 'UNEXPLAINED')})"
        for operator in report.uncounted
    ]
    notes += [f"branches at {line.split()[0]}" for line in report.to_dict()["unknown_branches"]]
    macs, dependent = report.macs.mean / 1e9, report.value_dependent_macs.mean / 1e9
    figures = f"{macs:,.2f} | {dependent:,.2f} | {report.parameters / 1e6:.2f}"
    is_explained = set(report.uncounted) <= set(case.explained)
    return f"{figures} | {'; '.join(notes)}".strip(), not is_explained


def sweep(cases: Iterable[Case], description: str) -> int:
    """Count the cases, print a row for each distinct result, and return the exit status."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("filters", nargs="*", help="only models whose name holds one of these")
    parser.add_argument("--mode", default="capacity")
    parser.add_argument("--shape", type=parse_shape, help="for the models that are given a size")
    parser.add_argument("--training", action="store_true")
    options, failures = parser.parse_args(), 0
    alike: dict[str, list[str]] = {}
    for case in cases:
        name = case.model.label or case.model.name
        if any(part in name for part in options.filters or [""]):
            cells, failed = _row(case, options)
            print(f"{name} | {cells}", file=sys.stderr)  # progress, as a sweep takes minutes
            gc.collect()  # or a few hundred models would pile up
            failures += failed
            alike.setdefault(cells, []).append(name)
    print("| model | GMACs | value-dependent | M parameters | notes |")
    print("| --- | ---: | ---: | ---: | --- |")
    for cells, (first, *others) in alike.items():
        print(f"| {first}{f' and {len(others)} more' * bool(others)} | {cells} |")
    return int(failures > 0)
