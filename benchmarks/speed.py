"""Time `d2flops analyze` over a dataset, and compare it with one image and detectron2's method.

    python benchmarks/speed.py instances_val2017.json

Each time is that of a whole process in capacity mode, which needs only the file's image sizes.
Subclasses of the R-CNNs, `fit`, `--gpu` and `table` are timed too.

detectron2's method is to trace each image with fvcore. It is timed on a few noise images at the
first sizes and scaled, since 5,000 would take hours. Its weights are random, so its ROI heads get
next to no boxes, and it decodes no files: both flatter it.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

MODELS = [
    "COCO-Detection/faster_rcnn_R_50_FPN_1x",
    "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x",
]
OTHER_MODELS = [
    "torchvision:fasterrcnn_resnet50_fpn",
    "torchvision:maskrcnn_resnet50_fpn",
    "ultralytics:yolov8n",
    "hf:facebook/detr-resnet-50",
]
PAPERS_TABLE = Path(__file__).parents[1] / "configs" / "table_detr_paper.yaml"
SUBCLASS = """
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN

@META_ARCH_REGISTRY.register()
class Ours(GeneralizedRCNN):
    def forward(self, batched_inputs):
        return super().forward(batched_inputs)
"""
TRACED_IMAGES = 8
REPEATS = 5


def trace_with_fvcore(name: str, annotations: str) -> None:
    """Count a few images by detectron2's method, and print the seconds spent after start-up."""
    import fvcore.nn
    import torch

    from d2flops import TracingAdapter
    from d2flops.data.formats import load_dataset
    from d2flops.families import BuildOptions
    from d2flops.families.registry import build

    subject = build(name, BuildOptions())
    images = load_dataset(annotations).images[:TRACED_IMAGES]
    start = time.perf_counter()
    for image_info in images:
        image = torch.randint(256, (3, *subject.input_size(image_info.size())), dtype=torch.uint8)
        call = subject.call(image, image_info.size(), None)
        adapter = TracingAdapter(subject.model.eval(), call.args, allow_non_tensor=True)
        fvcore.nn.FlopCountAnalysis(adapter, adapter.flattened_inputs).total()
    print(time.perf_counter() - start)


def timed(*command: str) -> tuple[float, str]:
    """Run Python with these arguments, and return its seconds and its output."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *command], check=True, capture_output=True, text=True)
    return time.perf_counter() - start, done.stdout


def d2flops_seconds(name: str, runs: list[tuple[Path, str]], *flags: str) -> list[float]:
    """The median seconds for each (file, `-n`) pair. They take turns, so noise hits all alike."""
    command = ("-m", "d2flops", "analyze", name, "--mode=capacity", *flags)
    rounds = [
        [timed(*command, f"--data={file}", "-n", count)[0] for file, count in runs]
        for _ in range(REPEATS)
    ]
    return [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]


def against_one_image(once: Path, tenfold: Path) -> None:
    print("| model | `-n 1` | `-n all` | ratio | the file ten times over |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name in MODELS + OTHER_MODELS:
        one, every, longer = d2flops_seconds(name, [(once, "1"), (once, "all"), (tenfold, "all")])
        cells = f"{one:.1f} s | {every:.1f} s | {every / one:.2f}× | {longer:.1f} s"
        print(f"| {name} | {cells} |", flush=True)


def subclasses(file: Path, folder: Path) -> None:
    (setup := folder / "ours.py").write_text(SUBCLASS)
    flags = f"--setup={setup}", "--set=MODEL.META_ARCHITECTURE=Ours"
    print("| subclass of | `-n 1` | `-n 100` | ratio | `-n all` | ratio |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name in MODELS:
        one, *more = d2flops_seconds(name, [(file, n) for n in ("1", "100", "all")], *flags)
        cells = " | ".join(f"{seconds:.1f} s | {seconds / one:.2f}×" for seconds in more)
        print(f"| {name} | {one:.1f} s | {cells} |", flush=True)


def against_detectron2(file: Path, images: int) -> None:
    print("| model | images | detectron2's method (scaled) | d2flops | ratio |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name in MODELS:
        whole, printed = timed(__file__, str(file), "--trace", name)
        on_images, counts = float(printed.split()[-1]), (min(100, images), images)
        seconds = d2flops_seconds(name, [(file, str(count)) for count in counts])
        for count, ours in zip(counts, seconds, strict=True):
            theirs = whole - on_images + on_images / TRACED_IMAGES * count
            cells = f"{count:,} | {theirs:,.0f} s | {ours:.1f} s | {theirs / ours:,.0f}×"
            print(f"| {name} | {cells} |", flush=True)


def fit_against_one_image() -> None:
    name, command = MODELS[1], ("-m", "d2flops")
    analyze = (*command, "analyze", name, "-n", "1")
    fits = [(*command, "fit", name, "--ddp", f"--gpu-memory={size}GiB") for size in (16, 80)]
    rounds = [[timed(*words)[0] for words in (analyze, *fits)] for _ in range(REPEATS)]
    one, *others = map(statistics.median, zip(*rounds, strict=True))
    ratios = " and ".join(f"{seconds / one:.2f}×" for seconds in others)
    print(f"`fit` on {name}, for 16 and 80 GiB, takes {ratios} the time of `analyze -n 1`.")


def gpu_against_a_count(file: Path) -> None:
    for name, count in ((MODELS[1], "1"), (MODELS[1], "100"), ("ultralytics:yolov8n", "100")):
        plain = ("-m", "d2flops", "analyze", name, f"--data={file}", "-n", count)
        rounds = [(timed(*plain)[0], timed(*plain, "--gpu=a100")[0]) for _ in range(REPEATS)]
        without, with_it = map(statistics.median, zip(*rounds, strict=True))
        print(f"`--gpu` on {name}, with `-n {count}`, takes {with_it / without:.2f}× the time.")


def table_against_its_rows(file: Path) -> None:
    command, data = ("-m", "d2flops"), f"--data={file}"
    table = (*command, "table", str(PAPERS_TABLE), data)
    names = [row["model"] for row in yaml.safe_load(PAPERS_TABLE.read_text())["rows"]]
    rows = [(*command, "analyze", name, data) for name in names]
    rounds = [[timed(*words)[0] for words in (table, *rows)] for _ in range(REPEATS)]
    together, *alone = map(statistics.median, zip(*rounds, strict=True))
    print(f"{PAPERS_TABLE.name} takes {together / sum(alone):.2f}× the time of its rows in turn.")


def main(annotations: Path, folder: Path) -> None:
    images = json.loads(annotations.read_text())["images"]
    sizes = [{"height": i["height"], "width": i["width"], "id": i["id"]} for i in images]
    once, tenfold = folder / "once.json", folder / "tenfold.json"
    once.write_text(json.dumps({"images": sizes}))
    tenfold.write_text(json.dumps({"images": [s | {"id": n} for n, s in enumerate(sizes * 10)]}))
    against_one_image(once, tenfold)
    print()
    subclasses(once, folder)
    print()
    against_detectron2(once, len(sizes))
    print()
    fit_against_one_image()
    gpu_against_a_count(once)
    table_against_its_rows(once)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("annotations", type=Path, help="a COCO JSON")
    parser.add_argument("--trace", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.trace:
        trace_with_fvcore(arguments.trace, str(arguments.annotations))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(arguments.annotations, Path(scratch))
