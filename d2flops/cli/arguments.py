"""The command line's flags. Nothing here imports torch."""

import argparse
import re
from pathlib import Path
from typing import Any, NoReturn

import d2flops
from d2flops.errors import InputError

FORMAT_OF_SUFFIX = {
    ".txt": "text",
    ".json": "json",
    ".csv": "csv",
    ".md": "markdown",
    ".tex": "latex",
    ".html": "html",
    ".htm": "html",
}
FORMATS = list(dict.fromkeys(FORMAT_OF_SUFFIX.values()))
PRECISIONS = ["fp32", "fp16", "bf16"]

_MODELS = """\
MODEL is one of:
  path/to/config.yaml, config.py            a yacs or LazyConfig file
  COCO-Detection/faster_rcnn_R_50_FPN_1x    a name in detectron2's zoo
  torchvision:NAME, timm:NAME, hf:REPO_OR_FOLDER
  ultralytics:NAME_OR_FILE, mmdet:NAME_OR_FILE
  file.py:function, package.module:function a function that returns an nn.Module
  PREFIX:NAME                               a model of an installed plug-in family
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


def _whole_number(least: int, text: str, also: str = "") -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number, at least {least}{also}")
    return int(text)


def positive(text: str) -> int:
    return _whole_number(1, text)


def natural(text: str) -> int:
    return _whole_number(0, text)


def sample_count(text: str) -> int | None:
    return None if text.lower() == "all" else _whole_number(1, text, ", or 'all'")


def shape(text: str) -> tuple[int, int]:
    sides = re.split(r"[xX×]", text)
    if len(sides) != 2 or not all(re.fullmatch(r"0*[1-9][0-9]{0,17}", side) for side in sides):
        raise argparse.ArgumentTypeError(f"{text!r} must be HEIGHTxWIDTH, such as 800x1216")
    return int(sides[0]), int(sides[1])


def override(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise argparse.ArgumentTypeError(f"{text!r} must be KEY=VALUE")
    return key.strip(), value


def part(text: str) -> tuple[str, list[str]]:
    name, _, listed = text.partition("=")
    modules = [module.strip() for module in listed.split(",")]
    if not name.strip() or not all(modules):
        raise argparse.ArgumentTypeError(f"{text!r} must be NAME=MODULE[,MODULE]")
    return name.strip(), modules


def path(text: str) -> Path:
    return Path(text).expanduser()


def indices(text: str) -> list[int]:
    return [natural(part) for part in text.replace(",", " ").split()]


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "--set",
        type=override,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a config key, or pass a builder's argument; repeatable",
    )
    group.add_argument(
        "--setup",
        action="append",
        default=[],
        metavar="MODULE:FUNCTION",
        help="first let a project register its datasets, classes and config keys",
    )
    group.add_argument(
        "--stub",
        action="append",
        default=[],
        metavar="MODULE",
        help="an empty stand-in for a module that is imported but not built; repeatable",
    )
    group.add_argument(
        "--weights",
        type=path,
        action="append",
        default=[],
        metavar="PATH",
        help="a .pth, .pkl or .safetensors checkpoint; one for each model",
    )
    group.add_argument(
        "--pretrained", action="store_true", help="download the model's published weights"
    )
    group.add_argument(
        "--trust-checkpoint",
        action="store_true",
        help="load the checkpoint with pickle, which can run code",
    )
    group.add_argument("--device", help="default: cpu at capacity, otherwise a GPU if there is one")
    group.add_argument("--seed", type=natural, help="default: the config's seed, or 0")
    parser.add_argument(
        "--verbose", action="store_true", help="show libraries' messages and tracebacks"
    )


def add_data_flags(parser: argparse.ArgumentParser, default_count: int | None) -> None:
    group = parser.add_argument_group("data")
    group.add_argument(
        "--data",
        metavar="SOURCE",
        help="a COCO or LVIS JSON, a YOLO data.yaml, Pascal VOC, a list of images, an image or "
        "folder, or a registered dataset; "
        "default: the config's dataset if it is on disk, else built-in scenes",
    )
    group.add_argument(
        "--images",
        type=path,
        metavar="FOLDER",
        help="where the images of a JSON, of VOC annotations or of a list are",
    )
    group.add_argument(
        "--shape", type=shape, metavar="HxW", help="give the model exactly this size"
    )
    group.add_argument(
        "--prompt",
        action="append",
        metavar="TEXT",
        help="what an open-vocabulary model is to find; repeatable, once for each class; "
        "default: the data's category names",
    )
    group.add_argument(
        "--mapper",
        metavar="MODULE:CALLABLE",
        help="the project's own way from an image's record to the model's input",
    )
    group.add_argument(
        "--loader",
        metavar="MODULE:CALLABLE",
        help="returns ready inputs, in the place of --data; it is given the config if it takes one",
    )
    group.add_argument(
        "-n",
        "--num-inputs",
        type=sample_count,
        default=default_count,
        metavar="N",
        help=f"the first N images by id, or 'all' (default: {default_count or 'all'})",
    )
    group.add_argument(
        "--skip-unreadable",
        action="store_true",
        help="skip missing or damaged images, and say how many",
    )


def add_counting_flags(parser: argparse.ArgumentParser, default_mode: str) -> None:
    group = parser.add_argument_group("counting")
    group.add_argument(
        "--mode",
        choices=["measured", "capacity"],
        help="run the model for real, or count from shapes with every filter open; "
        f"default: {default_mode}",
    )
    group.add_argument("--training", action="store_true", help="count forward and backward")
    group.add_argument(
        "--batch-size",
        type=positive,
        default=1,
        metavar="N",
        help="images in one sample, padded as the model's family pads them (default: 1)",
    )
    group.add_argument(
        "--precision",
        choices=PRECISIONS,
        default="fp32",
        help="the half precisions mean autocast (default: fp32)",
    )
    group.add_argument(
        "--part",
        type=part,
        action="append",
        default=[],
        metavar="NAME=MODULE[,MODULE]",
        help="put modules in a part, such as backbone, neck or head; repeatable",
    )
    group.add_argument(
        "--no-estimate",
        dest="estimate",
        action="store_false",
        help="in measured mode, skip the estimate for the whole dataset",
    )
    group.add_argument(
        "--workers",
        type=positive,
        metavar="N",
        help="processes that share the images on a CPU; default: as many as speed up capacity mode",
    )
    group = parser.add_argument_group("several processes (torchrun needs none of these)")
    group.add_argument(
        "--num-gpus",
        type=positive,
        default=1,
        metavar="N",
        help="processes on each machine; they use the CPU if it has no GPU",
    )
    group.add_argument("--num-machines", type=positive, default=1, metavar="N")
    group.add_argument("--machine-rank", type=natural, default=0, metavar="N")
    group.add_argument(
        "--dist-url",
        default="auto",
        metavar="URL",
        help="tcp://HOST:PORT of machine 0, where the machines meet",
    )


def _add_resource_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("further figures")
    group.add_argument(
        "--memory", action="store_true", help="the peak of live tensor bytes, and who holds them"
    )
    group.add_argument(
        "--latency", action="store_true", help="time the real model, and each of its modules"
    )


def _add_fit_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("training")
    group.add_argument(
        "--gpu-memory", required=True, metavar="SIZE", help="of one GPU, such as 16GiB"
    )
    group.add_argument(
        "--batch-size",
        type=positive,
        metavar="N",
        help="images on one GPU; default: the most that fit",
    )
    group.add_argument("--ddp", action="store_true", help="count DDP's buckets")
    group.add_argument(
        "--optimizer", choices=["sgd", "adam"], help="default: the config's, or else adam"
    )
    group.add_argument(
        "--precision", choices=PRECISIONS, help="default: the config's, or else fp32"
    )


def _add_output_flags(
    parser: argparse.ArgumentParser, formats: list[str]
) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("output")
    group.add_argument("--format", choices=formats, help="default: by --output's suffix, else text")
    group.add_argument(
        "-o", "--output", type=path, metavar="FILE", help="write here, not to stdout"
    )
    parser.set_defaults(formats=formats)
    return group


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="d2flops", description=d2flops.__doc__, epilog=_MODELS)
    parser.add_argument("--version", action="version", version=f"d2flops {d2flops.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, count in [
        ("analyze", "count a model's MACs, FLOPs, activations and parameters", 1),
        ("compare", "count models on the same images, or read saved JSON reports", "+"),
        ("fit", "say whether training fits in a GPU's memory; exit 1 if not", 1),
        ("unused", "find the parameters that never train; exit 1 if DDP would fail", 1),
    ]:
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=_MODELS,
            usage=f"d2flops {name} MODEL {'MODEL ... ' * (count == '+')}[options]",
            prog=f"d2flops {name}",
        )
        command.add_argument("models", nargs=count, metavar="MODEL", help="see below")  # type: ignore[arg-type]
        add_model_flags(command)
        add_data_flags(command, {"unused": 8, "fit": None}.get(name, 100))
        if name == "fit":
            _add_fit_flags(command)
            _add_output_flags(command, FORMATS)
            continue
        if name == "unused":
            command.add_argument(
                "--indices",
                type=indices,
                nargs="+",
                default=[],
                metavar="INDEX",
                help="name the parameter indices in DDP's error message",
            )
            _add_output_flags(command, ["text", "json"])
            continue
        add_counting_flags(command, "measured with trained weights and real images, else capacity")
        _add_resource_flags(command)
        output = _add_output_flags(command, FORMATS)
        if name == "analyze":
            output.add_argument(
                "--depth",
                type=natural,
                default=1,
                metavar="N",
                help="levels of modules to list (default: 1)",
            )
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
