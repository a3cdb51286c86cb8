"""Measure the time and memory that `analyze` adds to a forward pass of Faster R-CNN at 800x1216.

    python benchmarks/overhead.py

Time is the ratio of medians, over runs that alternate in one process. Peak memory is measured in a
separate process for each of the two.
"""

import resource
import statistics
import subprocess
import sys
import time

RUNS = 9


def contenders():
    """The two functions to compare, by name. Both run the same model on the same image."""
    import torch

    import d2flops
    from d2flops.families import BuildOptions
    from d2flops.families.registry import build

    # With this scale random weights stay finite, and 1,000 proposals reach the box head.
    options = BuildOptions(overrides={"MODEL.PIXEL_STD": [1000.0] * 3})
    model = build("COCO-Detection/faster_rcnn_R_50_FPN_1x", options).model.eval()
    inputs = [{"image": torch.randint(256, (3, 800, 1216), dtype=torch.uint8)}]
    return {
        "forward": torch.no_grad()(lambda: model(inputs)),
        "analyze": lambda: d2flops.analyze(model, inputs),
    }


def peak_memory(name: str) -> int:
    """The peak resident size of a new process that runs one of `contenders` once."""
    command = [sys.executable, __file__, name]
    return int(subprocess.run(command, check=True, capture_output=True).stdout.split()[-1])


def main() -> None:
    peaks = [statistics.median(peak_memory(n) for _ in range(3)) for n in ("forward", "analyze")]
    runs = contenders()
    seconds = {name: [] for name in runs}
    for _ in range(RUNS + 1):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    forward, analyze = (statistics.median(times[1:]) for times in seconds.values())
    print(f"time: {analyze / forward:.2f}× ({analyze:.2f} s against {forward:.2f} s)")
    print(f"peak memory: {peaks[1] / peaks[0]:.2f}×")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        contenders()[sys.argv[1]]()
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    else:
        main()
