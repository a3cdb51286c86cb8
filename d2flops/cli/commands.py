"""The commands of `d2flops`: the flags that each adds to its settings, and what it runs.

Each imports its pass only when it runs, so that the help and saved reports need no torch.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import d2flops
from d2flops.cli import arguments as flags
from d2flops.cli.arguments import NATURAL, Parser, flag_type, models_of, settings_of
from d2flops.errors import InputError, Interrupted
from d2flops.files import check_is_no_input
from d2flops.parallel.distributed import World
from d2flops.parallel.launching import INTERRUPTED, Cluster
from d2flops.render.document import Detail
from d2flops.render.formats import (
    FIGURE_FORMATS,
    FORMATS,
    figure_warnings,
    file_content,
    format_of,
    render,
    warnings_of,
)
from d2flops.render.tables.trade_offs import axes_of, not_a_table
from d2flops.results.diagnosis_data import DiagnosisData
from d2flops.results.fit_data import FitData
from d2flops.results.saved import is_saved_report
from d2flops.results.table_data import ComparisonData
from d2flops.tables.comparison import comparison_of, refuse_changes, require_several
from d2flops.tables.sweeps import parse_sweep, sweep_of

_MODELS = """\
MODEL is one of:
  path/to/config.yaml, config.py            a yacs or LazyConfig file
  COCO-Detection/faster_rcnn_R_50_FPN_1x    a name in detectron2's zoo
  torchvision:NAME, timm:NAME, hf:REPO_OR_FOLDER
  ultralytics:NAME_OR_FILE, mmdet:NAME_OR_FILE
  file.py:function, package.module:function a function that returns an nn.Module
  model.pt2, a TorchScript file             an exported model
  PREFIX:NAME                               a model of an installed plug-in family
"""
_TABLE = """\
FILE is YAML. Its paths are relative to it, and flags take the place of the settings at its top.
  data: instances_val2017.json
  columns: [AP, parameters, macs, backbone, memory, latency]
  rows:
    - {label: Baseline, model: COCO-Detection/faster_rcnn_R_50_FPN_1x, values: {AP: 37.9}}
    - {label: Ours, model: ours.yaml, setup: ["ours:add_config"], set: {MODEL.OURS.QUERIES: 300}}
    - {label: Counted before, model: saved.json}
    - {label: Quoted from its paper, values: {AP: 42.0, macs: 86 G}}
With a column of accuracy, -o figure.pdf or figure.svg plots it against the cost.
"""


class Output(NamedTuple):
    """What a command writes, and its exit status."""

    #: For stdout. It is empty if there are files.
    text: str
    warnings: list[str]
    status: int = 0
    files: dict[Path, bytes] = {}


def _costs(arguments: argparse.Namespace, world: World) -> ComparisonData:
    models, settings = models_of(arguments), settings_of(arguments)
    if arguments.command == "compare":
        require_several(models)
    if all(is_saved_report(model.source) for model in models):
        refuse_changes(list(flags.given_fields(Cluster, arguments)))
    elif _asks_for_a_figure(arguments):
        raise not_a_table()
    if "sweep" not in arguments:
        return comparison_of(models, settings, world)
    if len(arguments.sweep) > 1:
        raise InputError("--sweep varies one key. For several, list the rows in `d2flops table`.")
    _refuse_detail(arguments)
    key, values = arguments.sweep[0]
    return sweep_of(models[0], settings, key, values, world)


def _table(arguments: argparse.Namespace, world: World) -> ComparisonData:
    from d2flops.tables.table_file import read_table_file
    from d2flops.tables.table_reports import files_read, table_reports

    asked = flags.given_settings(arguments)
    if "weights" in asked:
        asked["weights"], *others = asked["weights"]
        if others:
            raise InputError("A table takes --weights once. Give each row its own in the file.")
    file = read_table_file(arguments.models[0], asked)
    for output in arguments.output:
        check_is_no_input(output, files_read(file))
    if _asks_for_a_figure(arguments):
        axes_of(file.layout)  # so that a table with no figure is refused before it is counted
    return table_reports(file)


def _fit(arguments: argparse.Namespace, world: World) -> FitData:
    (model,), settings = models_of(arguments), settings_of(arguments)
    from d2flops.passes.fit.answer import fit_answer

    return fit_answer(model, settings)


def _unused(arguments: argparse.Namespace, world: World) -> DiagnosisData:
    (model,), settings = models_of(arguments), settings_of(arguments)
    from d2flops.passes.unused.diagnosis import diagnose_on_data

    indices = [index for group in getattr(arguments, "indices", ()) for index in group]
    return diagnose_on_data(model, settings, None, indices, world)


def _add_detail_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("rows").add_argument
    add("--depth", type=NATURAL, metavar="N", help="levels of modules (default: 1)")
    add("--by-operator", action="store_true", help="also list the operators")
    add("--by-layer", action="store_true", help="also list each layer, with its output's shape")
    add(
        "--sweep",
        type=flag_type(parse_sweep),
        action="append",
        metavar="KEY=V1,V2",
        help="a row for each value of a config key, or of shape",
    )


def _add_index_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--indices",
        type=lambda text: [NATURAL(index) for index in text.replace(",", " ").split()],
        nargs="+",
        metavar="INDEX",
        help="name the parameter indices in DDP's error message",
    )


class Command(NamedTuple):
    """One command. `settings.py` says which settings it takes."""

    operands: str
    summary: str
    run: Callable[[argparse.Namespace, World], Any]
    #: Each adds flags that only the command line has.
    more_flags: tuple[Callable[[argparse.ArgumentParser], None], ...] = ()
    #: The class of what `run` returns.
    result: type = ComparisonData
    epilog: str = _MODELS


COMMANDS = {
    "analyze": Command(
        "MODEL",
        "count a model's MACs, FLOPs, activations and parameters",
        _costs,
        (_add_detail_flags, flags.add_cluster_flags),
    ),
    "compare": Command(
        "MODEL MODEL ...",
        "count models on the same images, or read saved JSON reports",
        _costs,
        (flags.add_cluster_flags,),
    ),
    "table": Command(
        "FILE", "make a paper's table from a file that lists its rows", _table, epilog=_TABLE
    ),
    "fit": Command(
        "MODEL", "say whether training fits in a GPU's memory; exit 1 if not", _fit, result=FitData
    ),
    "unused": Command(
        "MODEL",
        "find the parameters that never train; exit 1 if DDP would fail",
        _unused,
        (_add_index_flag, flags.add_cluster_flags),
        result=DiagnosisData,
    ),
}


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="d2flops", description=d2flops.__doc__, epilog=_MODELS)
    parser.add_argument("--version", action="version", version=f"d2flops {d2flops.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (operands, summary, _, more_flags, result, epilog) in COMMANDS.items():
        own = subparsers.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            usage=f"d2flops {name} {operands} [options]",
            prog=f"d2flops {name}",
            epilog=epilog,
        )
        first, *more = operands.split()
        own.add_argument("models", nargs="+" if more else 1, metavar=first, help="see below")
        flags.add_setting_flags(own, name)
        add = partial(own.add_argument_group("output").add_argument, default=None)
        add("--format", choices=FORMATS[result], help="default: by --output's suffix, else text")
        files: dict[str, Any] = {"type": _user_path, "action": "append", "default": []}
        add("-o", "--output", metavar="FILE", help="write here, not to stdout; repeatable", **files)
        for add_flags in more_flags:
            add_flags(own)
    return parser


def _user_path(text: str) -> Path:
    return Path(text).expanduser()


def file_formats(arguments: argparse.Namespace) -> dict[Path, str]:
    """For each output file, the format that was asked for, or else the one its suffix implies."""
    if arguments.format in FIGURE_FORMATS and not arguments.output:
        raise InputError("A figure is written to a file. Name one, as in -o figure.pdf.")
    try:
        return {
            path: arguments.format or format_of(path, COMMANDS[arguments.command].result)
            for path in arguments.output
        }
    except InputError as error:
        raise InputError(f"{error} Or pass --format.") from error


def _asks_for_a_figure(arguments: argparse.Namespace) -> bool:
    return any(format in FIGURE_FORMATS for format in file_formats(arguments).values())


def run_command(arguments: argparse.Namespace, world: World) -> Output:
    """Run the command and render its result, which after Ctrl-C is the part that was finished."""
    try:
        result = COMMANDS[arguments.command].run(arguments, world)
        is_too_large = isinstance(result, FitData) and not result.fits
        breaks_ddp = isinstance(result, DiagnosisData) and result.breaks_ddp
        status = 1 if is_too_large or breaks_ddp else 0
    except Interrupted as stop:
        result, status = stop.report, INTERRUPTED
    if world.rank:
        return Output("", [], INTERRUPTED if status == INTERRUPTED else 0)
    if isinstance(result, ComparisonData) and len(result.reports) == 1 and result.layout is None:
        result = result.reports[0]
    else:
        _refuse_detail(arguments)
    detail = Detail(**flags.given_fields(Detail, arguments))
    formats = file_formats(arguments)
    files = {path: file_content(result, format, detail) for path, format in formats.items()}
    text = "" if files else render(result, arguments.format or "text", detail, arguments.width)
    return Output(
        text, warnings_of(result) + figure_warnings(result, formats.values()), status, files
    )


def _refuse_detail(arguments: argparse.Namespace) -> None:
    if flags.given_fields(Detail, arguments):
        raise InputError(
            "--depth, --by-operator and --by-layer are for one model. For several, the HTML page "
            "has every module and operator."
        )
