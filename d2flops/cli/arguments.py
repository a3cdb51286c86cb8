"""The commands, and the flags that each takes. Nothing here imports torch."""

import argparse
from typing import Any, NoReturn

import d2flops
from d2flops.cli import flags
from d2flops.errors import InputError
from d2flops.render.formats import FORMAT_OF_SUFFIX

FORMATS = list(dict.fromkeys(FORMAT_OF_SUFFIX.values()))

_MODELS = """\
MODEL is one of:
  path/to/config.yaml, config.py            a yacs or LazyConfig file
  COCO-Detection/faster_rcnn_R_50_FPN_1x    a name in detectron2's zoo
  torchvision:NAME, timm:NAME, hf:REPO_OR_FOLDER
  ultralytics:NAME_OR_FILE, mmdet:NAME_OR_FILE
  file.py:function, package.module:function a function that returns an nn.Module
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
"""


class Parser(argparse.ArgumentParser):
    """Takes no abbreviations, and reports a mistake in two lines."""

    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(
            allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\nSee `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="d2flops", description=d2flops.__doc__, epilog=_MODELS)
    parser.add_argument("--version", action="version", version=f"d2flops {d2flops.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(
        name: str, takes: str, summary: str, epilog: str = _MODELS, **settings: Any
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            usage=f"d2flops {name} {takes} [options]",
            prog=f"d2flops {name}",
            epilog=epilog,
            **settings,
        )
        first, *more = takes.split()
        command.add_argument("models", nargs="+" if more else 1, metavar=first, help="see below")
        return command

    analyze = add_command(
        "analyze", "MODEL", "count a model's MACs, FLOPs, activations and parameters"
    )
    compare = add_command(
        "compare", "MODEL MODEL ...", "count models on the same images, or read saved JSON reports"
    )
    table = add_command(
        "table",
        "FILE",
        "make a paper's table from a file that lists its rows",
        epilog=_TABLE,
        argument_default=argparse.SUPPRESS,  # so that only a flag that is given overrides the file
    )
    fit = add_command("fit", "MODEL", "say whether training fits in a GPU's memory; exit 1 if not")
    unused = add_command(
        "unused", "MODEL", "find the parameters that never train; exit 1 if DDP would fail"
    )

    for command in (analyze, compare, fit, unused):
        flags.add_model_flags(command)
    for command in (analyze, compare, table):
        flags.add_data_flags(command, "100")
        flags.add_counting_flags(
            command, "measured with trained weights and real images, else capacity"
        )
        flags.add_resource_flags(command)
    flags.add_detail_flags(analyze)
    flags.add_data_flags(fit, "all")
    flags.add_fit_flags(fit)
    fit.set_defaults(num_inputs=None)
    flags.add_data_flags(unused, "8")
    flags.add_unused_flags(unused)
    unused.set_defaults(num_inputs=8)
    for command in (analyze, compare, table, fit, unused):
        flags.add_run_flags(command)
        flags.add_output_flags(command, ["text", "json"] if command is unused else FORMATS)
    for command in (analyze, compare):
        flags.add_cluster_flags(command)
    return parser


def output_format(arguments: argparse.Namespace) -> str:
    if arguments.format or arguments.output is None:
        return arguments.format or "text"
    implied = FORMAT_OF_SUFFIX.get(arguments.output.suffix.lower())
    if implied not in arguments.formats:
        suffixes = [
            suffix for suffix, name in FORMAT_OF_SUFFIX.items() if name in arguments.formats
        ]
        raise InputError(
            f"The name {arguments.output} implies no format. End it in {', '.join(suffixes)}, "
            "or pass --format."
        )
    return str(implied)
