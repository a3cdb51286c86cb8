"""Fit the constants in d2flops/gpus/cards.yaml to timings, and judge them on models left out.

    python benchmarks/gpu_time.py FILE... --recordings FOLDER [--save]
    python benchmarks/gpu_time.py --measure rtx4090 > mine.csv

A FILE is a CSV like gpu_timings.csv, one of timm's results/benchmark-infer-amp-nchw-*.csv,
detectron2's MODEL_ZOO.md or mmdetection's configs/ folder. FOLDER keeps each model's kernels. Run
it first where mmdetection is installed, to add those of its models. `--measure` times some of
torchvision's models on this machine's GPU, and prints them as such a CSV.
"""

import argparse
import csv
import sys
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import yaml
from gpu_recordings import recordings
from gpu_timings import Timing, read_timings
from scipy.optimize import least_squares

import d2flops
from d2flops.gpus.cards import FILE, Calibration, Conditions, key_of, known_cards
from d2flops.gpus.kinds import EFFICIENCIES
from d2flops.gpus.timeline import Work, times_of

# Where a fit for any card starts from.
START = dict.fromkeys(sorted({name for pair in EFFICIENCIES.values() for name in pair}), 0.7)
# No efficiency beats the data sheet. Large batches say too little of a kernel's fixed time.
MOST = dict.fromkeys(START, 1.0) | {"kernel_us": 10}
START |= {"depth": 100, "width": 30, "kernel_us": 4, "launch_us": 25, "view_us": 8}
FOLDS = 5
# A little over 8 in 10, as a range that is fitted holds a little less on new models.
QUANTILES = (0.075, 0.925)
# Errors beyond this share count by their size, and no longer by their square.
TYPICAL_ERROR = 0.1
# How strongly a constant is held to its start, where the timings say little about it.
PULL = 0.15
# Fewer rows of one kind say too little, and more are not needed in a fit for any card.
LEAST_ROWS = 10
MOST_ROWS_OF_A_SOURCE_TOGETHER = 80
MEASURED = """resnet18 resnet50 resnext50_32x4d densenet121 mobilenet_v3_large efficientnet_b0
    regnet_y_1_6gf convnext_tiny vgg16 vit_b_16 swin_t deeplabv3_resnet50""".split()

Constants = dict[str, float]


class Row(NamedTuple):
    timing: Timing
    work: Work

    @property
    def fold(self) -> int:
        return zlib.crc32(self.timing.architecture.encode()) % FOLDS


def grouped(rows: Iterable[Row], key: Callable[[Timing], object]) -> dict[object, list[Row]]:
    groups: dict[object, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row.timing), []).append(row)
    return groups


def errors_of(rows: list[Row]) -> Callable[[Constants], np.ndarray]:
    """A function that gives the logarithm of each estimate over its timing. They share a card."""
    card = known_cards().cards[rows[0].timing.gpu]
    work, real = Work.joined([row.work for row in rows]), [row.timing.ms for row in rows]
    starts = np.flatnonzero(work.starts_a_run)

    def errors(constants: Constants) -> np.ndarray:
        return np.log(np.add.reduceat(times_of(work, card, constants).sum(axis=0), starts) / real)

    return errors


def fitted(groups: Iterable[list[Row]], start: Constants) -> Constants:
    """Each group's rows are of one card. A small group counts for more than its size."""
    parts = [(errors_of(rows), (50 / len(rows)) ** 0.25) for rows in groups]
    first = np.log(list(start.values()))

    def residuals(logs: np.ndarray) -> np.ndarray:
        constants = dict(zip(start, np.exp(logs), strict=True))
        errors = [(errors(constants), weight) for errors, weight in parts]
        softened = [w * e / (0.5 + 0.5 * np.hypot(1, e / TYPICAL_ERROR)) ** 0.5 for e, w in errors]
        return np.concatenate([*softened, PULL * (logs - first)])

    most = np.log([MOST.get(name, np.inf) for name in start])
    inside = np.minimum(first, most - 0.01)
    logs = least_squares(residuals, inside, bounds=(-np.inf, most), ftol=2e-3, max_nfev=12).x
    return {name: float(f"{value:.3g}") for name, value in zip(start, np.exp(logs), strict=True)}


def for_any_card(rows: list[Row]) -> Constants:
    groups = grouped(rows, lambda timing: (timing.gpu, timing.source)).values()
    thinned = (some[:: 1 + len(some) // MOST_ROWS_OF_A_SOURCE_TOGETHER] for some in groups)
    return fitted(thinned, START)


def for_each_card(rows: list[Row], start: Constants) -> dict[object, Constants]:
    by_card = grouped(rows, lambda timing: timing.gpu).items()
    return {gpu: fitted(grouped(own, lambda t: t.source).values(), start) for gpu, own in by_card}


def left_out_errors(rows: list[Row]) -> dict[Timing, float]:
    """Each row's error with constants that were fitted without its architecture, on any card."""
    errors = {}
    for fold in range(FOLDS):
        others = [row for row in rows if row.fold != fold]
        shared = for_any_card(others)
        constants = for_each_card(others, shared)
        for gpu, own in grouped((row for row in rows if row.fold == fold), lambda t: t.gpu).items():
            found = errors_of(own)(constants.get(gpu, shared))
            errors.update(zip((row.timing for row in own), found, strict=True))
    return errors


def range_of(errors: Iterable[Iterable[float]]) -> tuple[float, float]:
    """The real time over the estimate, from the errors of some groups, which count alike."""
    levels = np.linspace(0, 1, 1000)
    alike = np.concatenate([np.quantile(list(group), levels) for group in errors])
    low, high = np.exp(np.quantile(-alike, QUANTILES))
    return round(float(low), 2), round(float(high), 2)


def range_on(gpu: str, rows: list[Row], errors: dict[Timing, float]) -> tuple[float, float]:
    """From the card's sources, with their rows for other cards too, as some have only a few."""
    by_source = grouped(rows, lambda timing: timing.source).values()
    sources = [own for own in by_source if any(row.timing.gpu == gpu for row in own)]
    large = [own for own in sources if len(own) >= LEAST_ROWS] or sources
    return range_of([errors[row.timing] for row in own] for own in large)


def by_macs(rows: list[Row]) -> list[float]:
    """The errors of a line in the MACs, fitted to the other folds' relative errors."""
    ms, folds = np.array([row.timing.ms for row in rows]), np.array([row.fold for row in rows])
    line = np.array([[1, row.work.flops.sum() / 1e12] for row in rows]) / ms[:, None]
    ratios = np.ones(len(rows))
    for fold in set(folds):
        others = line[folds != fold]
        ratios[folds == fold] = line[folds == fold] @ np.linalg.lstsq(others, others[:, 0] ** 0)[0]
    return list(np.log(np.maximum(ratios, 1e-3)))


def sizes(errors: Iterable[float]) -> str:
    median, high = np.quantile(abs(np.expm1(list(errors))), [0.5, 0.9])
    return f"{median:.1%} | {high:.0%}"


def print_left_out_models(rows: list[Row], errors: dict[Timing, float]) -> None:
    print("| card | timings | rows | median | 90th percentile | in the range | by MACs | 90th |")
    print("| --- | --- |" + " ---: |" * 6)
    groups = grouped(rows, lambda timing: (timing.gpu, timing.source))
    if detectors := [row for row in rows if row.timing.is_of_a_detector]:
        groups["v100", "all detectors in inference"] = detectors
    for (gpu, source), own in groups.items():
        ranges = {n: range_on(gpu, [r for r in rows if r.fold != n], errors) for n in range(FOLDS)}
        inside = [ranges[r.fold][0] <= np.exp(-errors[r.timing]) <= ranges[r.fold][1] for r in own]
        figures = f"{sizes(errors[row.timing] for row in own)} | {np.mean(inside):.0%}"
        of_macs = sizes(by_macs(own)) if len(own) >= LEAST_ROWS else "|"
        print(f"| {gpu} | {source} | {len(own)} | {figures} | {of_macs} |", flush=True)


def range_for_any_card(rows: list[Row]) -> tuple[float, float]:
    """Print how each card fares from its data sheet alone. Returns the range that covers all."""
    print("| card left out | median | 90th percentile | real time over the estimate |")
    print("| --- |" + " ---: |" * 3)
    ranges = []
    for gpu, own in grouped(rows, lambda timing: timing.gpu).items():
        errors = errors_of(own)(for_any_card([row for row in rows if row.timing.gpu != gpu]))
        ranges.append(range_of([errors]))
        print(f"| {gpu} | {sizes(errors)} | {ranges[-1][0]} to {ranges[-1][1]} |", flush=True)
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def conditions_of(rows: list[Row]) -> list[Conditions]:
    """The kinds of run that many rows have. A few small batches among large ones do not count."""
    kinds = grouped(rows, lambda t: (t.case.precision != "fp32", t.case.training)).items()
    batches = {kind: sorted(row.timing.case.batch_size for row in own) for kind, own in kinds}
    return [Conditions(*k, b[len(b) // 10]) for k, b in batches.items() if len(b) >= LEAST_ROWS]


def calibrate(files: list[Path], folder: Path, saves: bool) -> None:
    timings = [t._replace(gpu=key_of("gpu", t.gpu)) for file in files for t in read_timings(file)]
    launches = recordings((timing.case for timing in timings), folder)
    works = {case: Work.of([run]) for case, run in launches.items()}
    rows = [Row(timing, works[timing.case]) for timing in timings if timing.case in works]
    print(f"{len(rows):,} of {len(timings):,} timings have their kernels.\n")
    errors, cards = left_out_errors(rows), known_cards()
    print_left_out_models(rows, errors)
    by_card = grouped(rows, lambda timing: timing.gpu)
    if len(by_card) > 2:  # fewer say nothing of an unknown card
        print()
        cards.any_card = Calibration(for_any_card(rows), range_for_any_card(rows))
    for gpu, constants in for_each_card(rows, cards.any_card.constants).items():
        own = by_card[gpu]
        sources = list(dict.fromkeys(row.timing.source for row in own))
        spread = range_on(gpu, rows, errors)
        cards.cards[gpu].calibration = Calibration(constants, spread, sources, conditions_of(own))
    if saves:
        plain = msgspec.json.decode(msgspec.json.encode(cards))
        heading = FILE.read_text("utf-8").partition("cards:")[0]
        text = yaml.safe_dump(plain, sort_keys=False, default_flow_style=None, width=92)
        FILE.write_text(heading + text, "utf-8")


def measure(gpu: str, device: str) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow("source gpu model set architecture shape batch_size precision ms".split())
    for name in MEASURED:
        for batch_size, precision in ((1, "fp32"), (32, "fp32"), (1, "fp16"), (32, "fp16")):
            model, settings = f"torchvision:{name}", (batch_size, precision)
            ms = d2flops.count(
                model,
                shape=(224, 224),
                batch_size=batch_size,
                precision=precision,
                device=device,
                latency=True,
            ).latency_ms
            writer.writerow(["gpu_time.py", gpu, model, "", name, "224x224", *settings, ms])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE")
    parser.add_argument("--recordings", type=Path, default=Path("recordings"), metavar="FOLDER")
    parser.add_argument("--save", action="store_true", help="write the constants to cards.yaml")
    parser.add_argument("--measure", metavar="NAME", help="this machine's GPU, as in cards.yaml")
    arguments = parser.parse_args()
    if arguments.measure:
        measure(key_of("gpu", arguments.measure), "cuda")
    elif arguments.files:
        calibrate(arguments.files, arguments.recordings, arguments.save)
    else:
        parser.error("give the files of timings, or --measure")
