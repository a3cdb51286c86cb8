"""The groups of flags that the commands are made of.

A setting that has no default here gets that of `Settings`, or of a table's file.
"""

import argparse

from d2flops.cli.flag_values import (
    indices,
    natural,
    override,
    part,
    path,
    positive,
    sample_count,
    shape,
    sweep,
)

PRECISIONS = ["fp32", "fp16", "bf16"]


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


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("run")
    group.add_argument("--device", help="default: cpu at capacity, otherwise a GPU if there is one")
    group.add_argument("--seed", type=natural, help="default: the config's seed, or 0")
    group.add_argument(
        "--verbose",
        action="store_true",
        default=False,
        help="show libraries' messages and tracebacks",
    )


def add_data_flags(parser: argparse.ArgumentParser, default_count: str) -> None:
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
        "-n",
        "--num-inputs",
        type=sample_count,
        default=argparse.SUPPRESS,
        metavar="N",
        help=f"the first N images by id, or 'all' (default: {default_count})",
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
        default=argparse.SUPPRESS,
        metavar="N",
        help="images in one sample, padded as the model's family pads them (default: 1)",
    )
    group.add_argument(
        "--precision",
        choices=PRECISIONS,
        default=argparse.SUPPRESS,
        help="the half precisions mean autocast (default: fp32)",
    )
    group.add_argument(
        "--part",
        type=part,
        action="append",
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


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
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


def add_resource_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("further figures")
    group.add_argument(
        "--memory", action="store_true", help="the peak of live tensor bytes, and who holds them"
    )
    group.add_argument(
        "--latency", action="store_true", help="time the real model, and each of its modules"
    )


def add_fit_flags(parser: argparse.ArgumentParser) -> None:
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


def add_unused_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--indices",
        type=indices,
        nargs="+",
        default=[],
        metavar="INDEX",
        help="name the parameter indices in DDP's error message",
    )


def add_detail_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("rows")
    group.add_argument(
        "--depth", type=natural, default=1, metavar="N", help="levels of modules (default: 1)"
    )
    group.add_argument("--by-operator", action="store_true", help="also list the operators")
    group.add_argument(
        "--by-layer", action="store_true", help="also list each layer, with its output's shape"
    )
    group.add_argument(
        "--sweep",
        type=sweep,
        action="append",
        metavar="KEY=V1,V2",
        help="a row for each value of a config key, or of shape",
    )


def add_output_flags(parser: argparse.ArgumentParser, formats: list[str]) -> None:
    group = parser.add_argument_group("output")
    group.add_argument("--format", choices=formats, help="default: by --output's suffix, else text")
    group.add_argument(
        "-o", "--output", type=path, metavar="FILE", help="write here, not to stdout"
    )
    parser.set_defaults(formats=formats, format=None, output=None)
