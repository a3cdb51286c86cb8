"""Count every stock model at capacity, and print what each leaves uncounted.

    python benchmarks/sweep.py [FILTER ...] [--mode measured] [--training] [--shape HxW]

Exits with 1 if a model that can be built fails, or leaves anything uncounted.
"""

import argparse
import gc
import importlib.util
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torchvision

from d2flops.cli.arguments import build_parser
from d2flops.cli.console import quiet
from d2flops.cli.plan import make_plan
from d2flops.cli.reporting import count_subject
from d2flops.cli.team import Team
from d2flops.errors import Error, first_line
from d2flops.sources.models.detectron2_config import zoo_folder

POINT_REND = [
    "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x",
    "--setup=detectron2.projects.point_rend:add_pointrend_config",
    "--set=MODEL.ROI_MASK_HEAD.NAME=PointRendMaskHead",
    "--set=MODEL.ROI_MASK_HEAD.POINT_HEAD_ON=True",
    "--set=MODEL.ROI_MASK_HEAD.POOLER_TYPE=",
    "--set=MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES=True",
]


def zoo_models() -> Iterator[tuple[str, list[str]]]:
    if (zoo := zoo_folder()) is None:
        return
    for path in sorted(zoo.rglob("*")):
        name = path.relative_to(zoo).as_posix()
        is_fragment = "Base-" in name or name.startswith("common/")
        if path.suffix in (".yaml", ".py") and not is_fragment:
            if "torchvision_imagenet" not in name:  # a classifier, with ImageNet's own loader
                yield name, [name]
    yield "PointRend", POINT_REND


def torchvision_models() -> Iterator[tuple[str, list[str]]]:
    models = torchvision.models
    for family in (models.detection, models.segmentation, models):
        for name in models.list_models(family):
            yield f"torchvision:{name}", [f"torchvision:{name}"]


def transformers_models(folder: Path) -> Iterator[tuple[str, list[str]]]:
    if importlib.util.find_spec("transformers") is None:
        return
    import transformers

    resnet = transformers.ResNetConfig(out_features=["stage4"])
    for name, config in {
        "DETR": transformers.DetrConfig(backbone_config=resnet),
        "Deformable DETR": transformers.DeformableDetrConfig(
            backbone_config=transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
        ),
        "RT-DETR": transformers.RTDetrConfig(),
        "Mask2Former": transformers.Mask2FormerConfig(),
    }.items():
        config.save_pretrained(folder / name)
        yield f"transformers {name}", [f"hf:{folder / name}"]


def row(name: str, words: list[str], options: argparse.Namespace) -> tuple[str, bool]:
    """The cells that follow a model's name, and whether they are a failure."""
    # A classifier keeps the size that it was made for.
    classifiers = torchvision.models.list_models(torchvision.models)
    own_size = name.removeprefix("torchvision:") in classifiers
    flags = ["--data=d2flops_synthetic", "-n1", f"--mode={options.mode}", "--no-estimate"]
    flags += [f"--shape={options.shape}"] * (not own_size) + ["--training"] * options.training
    arguments = build_parser().parse_args(["analyze", *words, *flags])
    with quiet(verbose=False) as messages:
        try:
            plan = make_plan(arguments, arguments.models, local_rank=0)
        except Error as error:
            return f"| | | cannot be built: {first_line(error).split(': ', 1)[-1]}", False
        try:
            data = count_subject(plan.subjects[0], plan, arguments, Team(), messages)
        except Error as error:
            return f"| | | FAILED: {error}", True
    remarks = [f"uncounted: {operator}" for operator in data.uncounted]
    remarks += [f"branches at {line.split()[0]}" for line in data.unknown_branches]
    macs, dependent = (data.total[metric].mean / 1e9 for metric in ("macs", "value_dependent_macs"))
    figures = f"{macs:,.2f} | {dependent:,.2f} | {data.total.parameters / 1e6:.2f}"
    return f"{figures} | {'; '.join(remarks)}".strip(), bool(data.uncounted)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("filters", nargs="*", help="only models whose name holds one of these")
    parser.add_argument("--mode", default="capacity")
    parser.add_argument("--shape", default="800x1216")
    parser.add_argument("--training", action="store_true")
    options, failures = parser.parse_args(), 0
    alike: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, words in [
            *zoo_models(),
            *transformers_models(Path(folder)),
            *torchvision_models(),
        ]:
            if any(part in name for part in options.filters or [""]):
                cells, failed = row(name, words, options)
                gc.collect()  # or a few hundred models would pile up
                failures += failed
                alike.setdefault(cells, []).append(name)
    print("| model | GMACs | value-dependent | M parameters | remarks |")
    print("| --- | ---: | ---: | ---: | --- |")
    for cells, (first, *others) in alike.items():
        print(f"| {first}{f' and {len(others)} more' * bool(others)} | {cells} |")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
