"""Compare the peak memory that capacity mode finds from shapes with that of a real run on the CPU.

    python benchmarks/memory.py [PART_OF_A_MODEL_NAME ...]

Capacity mode keeps as many boxes as a model allows, so the real run is made to keep as many.
"""

import copy
import sys
from pathlib import Path

import torch

import d2flops
from d2flops.cli.console import quiet
from d2flops.data.synthetic import scene
from d2flops.data.targets import Targets
from d2flops.families import BuildOptions
from d2flops.families.registry import build

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from real_memory import real_peak  # noqa: E402

SIZE = (800, 1216)
# These overrides make heads with random weights keep every box. A large pixel std keeps their
# scores finite, and a low IoU threshold fills the foreground samples in training.
OPEN_DETECTRON2 = {
    "MODEL.PIXEL_STD": "[1000.0, 1000.0, 1000.0]",
    "MODEL.RETINANET.SCORE_THRESH_TEST": -1.0,
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": -1.0,
    "MODEL.RPN.NMS_THRESH": 1.0,
    "MODEL.ROI_HEADS.IOU_THRESHOLDS": "[0.01]",
}
OPEN_TORCHVISION = {
    "box_score_thresh": -1.0,
    "rpn_nms_thresh": 1.0,
    "box_fg_iou_thresh": 0.05,
    "box_bg_iou_thresh": 0.05,
    "image_std": [100.0] * 3,
}
MODELS = [
    ("COCO-Detection/retinanet_R_50_FPN_1x", OPEN_DETECTRON2, SIZE),
    ("torchvision:retinanet_resnet50_fpn", {"image_std": [100.0] * 3}, SIZE),
    ("hf:facebook/detr-resnet-50", {}, SIZE),
    ("torchvision:resnet50", {}, (224, 224)),
    ("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x", OPEN_DETECTRON2, SIZE),
    ("torchvision:maskrcnn_resnet50_fpn", OPEN_TORCHVISION, SIZE),
]


def row(name: str, overrides: dict, size: tuple[int, int], training: bool) -> str:
    options = BuildOptions(overrides, training=training, random_means_capacity=True, is_timed=True)
    subject, image_info = build(name, options), scene(size, 0)
    targets = Targets(size, image_info.objects()) if training and subject.takes_targets else None
    call = subject.call(subject.prepared(image_info.pixels(), resize=False), size, targets)
    ours = d2flops.analyze(subject.model, call, mode="capacity", training=training, memory=True)
    real = real_peak(subject.model, lambda: copy.deepcopy((call.args, call.kwargs)), training)
    cells = [f"{peak / 2**20:,.1f}" for peak in (ours.peak_memory, real)]
    cells += [f"{ours.peak_memory / real - 1:+.1%}"]
    return f"| {name} | {'training' if training else 'inference'} | {' | '.join(cells)} |"


def main() -> None:
    print("| model | pass | capacity, MiB | real | difference |")
    print("| --- | --- | ---: | ---: | ---: |")
    for name, overrides, size in MODELS:
        for training in (False, True) if any(w in name for w in sys.argv[1:] or [""]) else ():
            torch.manual_seed(0)
            with quiet(verbose=False):
                line = row(name, overrides, size, training)
            print(line, flush=True)


if __name__ == "__main__":
    main()
