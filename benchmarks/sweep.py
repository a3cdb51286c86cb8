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

import d2flops
from d2flops.cli.arguments import shape
from d2flops.cli.console import quiet
from d2flops.errors import first_line
from d2flops.families.detectron2.zoo import zoo_folder

POINT_REND = d2flops.Model(
    "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x",
    label="PointRend",
    setup=["detectron2.projects.point_rend:add_pointrend_config"],
    overrides={
        "MODEL.ROI_MASK_HEAD.NAME": "PointRendMaskHead",
        "MODEL.ROI_MASK_HEAD.POINT_HEAD_ON": True,
        "MODEL.ROI_MASK_HEAD.POOLER_TYPE": "",
        "MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES": True,
    },
)


def zoo_models() -> Iterator[d2flops.Model]:
    if (zoo := zoo_folder()) is None:
        return
    for path in sorted(zoo.rglob("*")):
        name = path.relative_to(zoo).as_posix()
        is_fragment = "Base-" in name or name.startswith("common/")
        if path.suffix in (".yaml", ".py") and not is_fragment:
            if "torchvision_imagenet" not in name:  # a classifier, with ImageNet's own loader
                yield d2flops.Model(name)
    yield POINT_REND


def torchvision_models() -> Iterator[d2flops.Model]:
    models = torchvision.models
    for family in (models.detection, models.segmentation, models):
        for name in models.list_models(family):
            yield d2flops.Model(f"torchvision:{name}")


def transformers_models(folder: Path) -> Iterator[d2flops.Model]:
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
        yield d2flops.Model(f"hf:{folder / name}", label=f"transformers {name}")


def row(model: d2flops.Model, options: argparse.Namespace) -> tuple[str, bool]:
    """The cells that follow a model's name, and whether they are a failure."""
    # A classifier keeps the size that it was made for.
    classifiers = torchvision.models.list_models(torchvision.models)
    own_size = model.name.removeprefix("torchvision:") in classifiers
    try:
        with quiet(verbose=False):
            report = d2flops.count(
                model,
                "d2flops_synthetic",
                num_inputs=1,
                shape=None if own_size else options.shape,
                mode=options.mode,
                training=options.training,
                estimate=False,
            )
    except d2flops.Error as error:
        if str(error).startswith(("Cannot build", "Cannot load")):
            return f"| | | cannot be built: {first_line(error).split(': ', 1)[-1]}", False
        return f"| | | FAILED: {error}", True
    remarks = [f"uncounted: {operator}" for operator in report.uncounted]
    remarks += [f"branches at {line.split()[0]}" for line in report.to_dict()["unknown_branches"]]
    macs, dependent = report.macs.mean / 1e9, report.value_dependent_macs.mean / 1e9
    figures = f"{macs:,.2f} | {dependent:,.2f} | {report.parameters / 1e6:.2f}"
    return f"{figures} | {'; '.join(remarks)}".strip(), bool(report.uncounted)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("filters", nargs="*", help="only models whose name holds one of these")
    parser.add_argument("--mode", default="capacity")
    parser.add_argument("--shape", type=shape, default="800x1216")
    parser.add_argument("--training", action="store_true")
    options, failures = parser.parse_args(), 0
    alike: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for model in [
            *zoo_models(),
            *transformers_models(Path(folder)),
            *torchvision_models(),
        ]:
            name = model.label or model.name
            if any(part in name for part in options.filters or [""]):
                cells, failed = row(model, options)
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
