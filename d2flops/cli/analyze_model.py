"""detectron2's `tools/analyze_model.py`: its flags and result lines, over our counter."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from d2flops.cli import arguments as flags
from d2flops.cli.commands import Output
from d2flops.cli.main import execute
from d2flops.errors import Interrupted
from d2flops.parallel.distributed import World
from d2flops.parallel.launching import INTERRUPTED
from d2flops.render.tables import cost, sentences
from d2flops.render.tables.module_lines import module_lines
from d2flops.results.cost_data import ReportData
from d2flops.results.method import ModeChoice, ModeReason
from d2flops.results.notes import HarmlessRandomHeads, RandomHeads

TASKS = ("flop", "activation", "parameter", "structure")
_TABLE_DEPTH = 3
# The flags of detectron2's tool, which takes any abbreviation that fits only one of them.
_ORIGINAL_FLAGS = """--config-file --tasks --num-inputs --resume --eval-only --num-gpus --help
    --num-machines --machine-rank --dist-url""".split()
_EXAMPLES = """\
examples:
  %(prog)s --config-file configs/mask_rcnn_small.yaml --tasks flop parameter -n 10
  %(prog)s --config-file config.yaml --tasks flop -n 100 MODEL.WEIGHTS model_final.pth
  %(prog)s --config-file config.py --tasks flop -n 100 train.init_checkpoint=model_final.pth
"""


def _spelled_out(word: str) -> str:
    """Complete an abbreviation of one of the original flags."""
    flag, equals, value = word.partition("=")
    fitting = [full for full in _ORIGINAL_FLAGS if flag.startswith("--") and full.startswith(flag)]
    return fitting[0] + equals + value if len(fitting) == 1 else word


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = flags.Parser(
        description="Count a detectron2 model over its config's test dataset.",
        usage="%(prog)s --config-file FILE --tasks TASK [TASK ...] [options] [overrides]",
        epilog=_EXAMPLES,
    )
    parser.add_argument("--config-file", required=True, metavar="FILE", help="yacs or LazyConfig")
    parser.add_argument("--tasks", required=True, nargs="+", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("opts", nargs="*", metavar="overrides", help="KEY VALUE, or key=value")
    for ignored in ("--resume", "--eval-only"):
        parser.add_argument(ignored, action="store_true", help="accepted, and has no effect")
    flags.add_setting_flags(parser, "tool")
    flags.add_cluster_flags(parser)
    parser.set_defaults(command="tool", overrides=[], opts=[], output=[], format="text")
    typed = sys.argv[1:] if argv is None else argv
    arguments = parser.parse_intermixed_args(list(map(_spelled_out, typed)))
    arguments.models = [arguments.config_file]
    # Overrides that directly follow the tasks have been read as more tasks.
    words = arguments.tasks
    end = next((n for n, word in enumerate(words) if word not in TASKS), len(words))
    arguments.tasks, rest = list(dict.fromkeys(words[:end])), words[end:]
    if rest and (not end or not (rest[0].isupper() or "=" in rest[0] or "." in rest[0])):
        parser.error(f"{rest[0]!r} is not a task. Choose from: {', '.join(TASKS)}")
    overrides = iter(rest + arguments.opts)
    for word in overrides:
        key, equals, value = word.partition("=")
        given = value if equals else next(overrides, None)
        if given is None:
            parser.error(f"the override {key} has no value. Write KEY VALUE, or key=value")
        arguments.overrides.append((key, given))
    return arguments


def _per_operator(data: ReportData, metric: str, unit: float) -> str:
    figures = {name: row[metric] for name, row in data.operators.items()}
    return str([(name, figure.mean / unit) for name, figure in figures.items() if figure.max])


def _gflops(data: ReportData) -> str:
    total, caveat = data.total["fvcore"], " (lower bound)" if data.uncounted else ""
    return f"{total.mean / 1e9:.1f}±{total.std / 1e9:.1f}{caveat}"


def _flop_lines(data: ReportData, at_capacity: ReportData | None, width: int | None) -> list[str]:
    from d2flops.render.writers.text import draw, rich_table

    table = cost.module_tree(data, module_lines(data, _TABLE_DEPTH))
    lines = [
        f"Flops table, as a mean over {data.num_samples} samples (Flops are the fvcore column):",
        draw([rich_table(table)] if table.rows else [], width),
        "Average GFlops for each type of operators:",
        _per_operator(data, "fvcore", 1e9),
        f"Total GFlops: {_gflops(data)}",
    ]
    if at_capacity is not None:
        lines.append(
            f"GFlops at capacity, with every filter open and any weights: {_gflops(at_capacity)}"
        )
    return lines


def _activation_lines(data: ReportData) -> list[str]:
    total = data.total["activations"]
    return [
        "(Million) Activations for Each Type of Operators:",
        _per_operator(data, "activations", 1e6),
        f"Total (Million) Activations: {round(total.mean / 1e6, 6)}±{round(total.std / 1e6, 6)}",
    ]


def _count(
    arguments: argparse.Namespace, world: World
) -> tuple[Any, ReportData, ReportData | None, int]:
    """The model, its report, a report at capacity if the first is in doubt, and the exit status.

    Unlike `d2flops analyze`, this fails if the config's dataset is missing, as the original does.
    """
    from d2flops.passes.cost.cost_pass import CostPass
    from d2flops.passes.cost_report import cost_reports
    from d2flops.passes.pipeline import run_optional_pass
    from d2flops.planning.plan import planned

    models, settings = flags.models_of(arguments), flags.settings_of(arguments)
    with planned(models, settings, world, needs_own_data=True) as (plan,):
        model, at_capacity = plan.subject.model, None
        if plan.mode == "measured":
            plan = replace(plan, mode_choice=ModeChoice("measured", ModeReason.TOOL_DEFAULT))
        try:
            (data,) = cost_reports(nullcontext([plan]))
        except Interrupted as stop:
            return model, stop.report[0], None, INTERRUPTED
        if plan.mode == "measured" and not plan.subject.weights.trained:
            if not any(isinstance(note, RandomHeads) for note in data.notes):
                data.notes.append(HarmlessRandomHeads())
            try:
                if "flop" in arguments.tasks:
                    bound = CostPass(plan.in_mode("capacity"), "Counting at capacity")
                    at_capacity = run_optional_pass(bound)
            except KeyboardInterrupt:
                return model, data, None, INTERRUPTED
        return model, data, at_capacity, 0


def _run_tasks(arguments: argparse.Namespace, world: World) -> Output:
    from d2flops.planning.subjects import structure_of
    from d2flops.render.writers.text import draw, labelled_grid
    from d2flops.tracing.fvcore_classes import parameter_count_table

    data, lines = None, []
    if {"flop", "activation"} & set(arguments.tasks):
        model, data, at_capacity, status = _count(arguments, world)
    else:
        model = structure_of(flags.models_of(arguments)[0], flags.settings_of(arguments))
    for task in arguments.tasks:
        if task == "parameter":
            lines += ["Parameter Count:", parameter_count_table(model, max_depth=5)]
        elif task == "structure":
            lines += ["Model Structure:", str(model)]
        elif data and task == "flop":
            lines += _flop_lines(data, at_capacity, arguments.width)
        elif data:
            lines += _activation_lines(data)
        lines.append("")
    if data is None:
        return Output("\n".join(lines), [])
    lines.append(draw([labelled_grid(sentences.footer(data))], arguments.width))
    warnings = sentences.warnings(data)
    if at_capacity is not None and at_capacity.unknown_branches:
        without_repeats = replace(at_capacity, uncounted={}, skipped_images=0, notes=[])
        warnings += sentences.warnings(without_repeats)
    lines += [f"! {warning}" for warning in warnings]
    return Output("\n".join(lines).rstrip() + "\n", warnings, status)


def main(argv: Sequence[str] | None = None) -> int:
    return execute(_run_tasks, _parse(argv))
