"""Compare d2flops' median latency with torch.utils.benchmark's, on the same model and input.

    python benchmarks/latency.py

A machine's speed drifts, so the two take turns and are compared round by round. torch is also
compared with itself, which shows how much of a difference is noise.
"""

import statistics

import torch
import torchvision
from torch.utils.benchmark import Timer

import d2flops

ROUNDS = 11
MODELS = {
    "mobilenet_v3_small": ({}, torch.rand(1, 3, 224, 224)),
    "resnet50": ({}, torch.rand(1, 3, 224, 224)),
    "vit_b_32": ({}, torch.rand(1, 3, 224, 224)),
    "ssdlite320_mobilenet_v3_large": ({"weights_backbone": None}, [torch.rand(3, 320, 320)]),
    "retinanet_resnet50_fpn": (
        {"weights_backbone": None, "min_size": 320},
        [torch.rand(3, 320, 320)],
    ),
}


def by_d2flops(model: torch.nn.Module, inputs: object) -> float | None:
    return d2flops.analyze(model, inputs, latency=True).latency_ms


def by_torch(model: torch.nn.Module, inputs: object) -> float:
    names = {"model": model, "inputs": inputs}
    timer = Timer("model(inputs)", globals=names)
    with torch.no_grad():
        return 1000 * timer.blocked_autorange(min_run_time=1).median


def median_difference(times: tuple[float, ...], reference: tuple[float, ...]) -> float:
    return statistics.median(one / other - 1 for one, other in zip(times, reference, strict=True))


def main() -> None:
    torch.set_num_threads(1)  # the default of torch's timer, and steadier than all the cores
    print("| model | d2flops | `torch.utils.benchmark` | difference | torch against itself |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, (settings, inputs) in MODELS.items():
        model = torchvision.models.get_model(name, weights=None, **settings).eval()
        rounds = [
            (by_d2flops(model, inputs), by_torch(model, inputs), by_torch(model, inputs))
            for _ in range(ROUNDS)
        ]
        ours, theirs, again = zip(*rounds, strict=True)
        cells = [f"{statistics.median(times):.1f} ms" for times in (ours, theirs)]
        cells += [f"{median_difference(times, theirs):+.1%}" for times in (ours, again)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
