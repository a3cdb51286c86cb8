"""Our median latency, against that of torch.utils.benchmark on the same model and input."""

import statistics

import torch
import torchvision
from torch.utils.benchmark import Timer

import d2flops

ROUNDS = 5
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


def by_torch(model: torch.nn.Module, inputs: object) -> float:
    names = {"model": model, "inputs": inputs}
    timer = Timer("model(inputs)", globals=names, num_threads=torch.get_num_threads())
    with torch.no_grad():
        return 1000 * timer.blocked_autorange(min_run_time=2).median


def main() -> None:
    """The two alternate, and each figure is the median of its rounds."""
    print("| model | d2flops | `torch.utils.benchmark` | difference |")
    print("| --- | ---: | ---: | ---: |")
    for name, (settings, inputs) in MODELS.items():
        model = torchvision.models.get_model(name, weights=None, **settings).eval()
        rounds = [
            (d2flops.analyze(model, inputs, latency=True).latency_ms, by_torch(model, inputs))
            for _ in range(ROUNDS)
        ]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"| {name} | {ours:.2f} ms | {theirs:.2f} ms | {ours / theirs - 1:+.1%} |", flush=True
        )


if __name__ == "__main__":
    main()
