"""Count one config of each of mmdetection's methods, and print what each leaves uncounted.

GLIP and Grounding DINO are built only if BERT's config and tokenizer are in the hub's cache.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from sweeping import Case, sweep

import d2flops
from d2flops.families.mmdet.zoo import bundled_folder

SHAPE = (800, 1280)
NOT_METHODS = ("_base_", "common")
# They take videos or pairs of crops. Their detectors are methods of their own.
TRACKERS = """bytetrack deepsort mask2former_vis masktrack_rcnn ocsort qdtrack reid sort
    strongsort""".split()
# Operators and heads that their method's first config does not have.
FURTHER = """carafe/mask-rcnn_r50_fpn-carafe_1x_coco cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco
    centernet/centernet_r18-dcnv2_8xb16-crop512-140e_coco
    cascade_rpn/cascade-rpn_faster-rcnn_r50-caffe_fpn_1x_coco
    dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco
    detectors/detectors_htc-r50_1x_coco faster_rcnn/faster-rcnn_r50_fpn_ohem_1x_coco
    faster_rcnn/faster-rcnn_r50_fpn_soft-nms_1x_coco guided_anchoring/ga-retinanet_r50_fpn_1x_coco
    gcnet/mask-rcnn_r50-gcb-r4-c3-c5_fpn_1x_coco nas_fpn/retinanet_r50_nasfpn_crop640-50e_coco
    libra_rcnn/libra-faster-rcnn_r50_fpn_1x_coco
    pisa/faster-rcnn_r50_fpn_pisa_1x_coco rtmdet/rtmdet-ins_tiny_8xb32-300e_coco""".split()
EXPLAINED = {"AutoAssign": "its loss weighs each prediction by a learned prior, element-wise"}


def plainness(config: Path) -> tuple[bool, bool, int, str]:
    """Sort a method's configs: trainable first, then ResNet-50, then the shortest name."""
    cannot_train = re.search(r"_(tta|base)$|^tta|^glip.*pretrain", config.stem) is not None
    return cannot_train, "r50" not in config.stem, len(config.stem), config.stem


def methods() -> Iterator[Case]:
    folder = bundled_folder()
    assert folder is not None, "This needs mmdet: use the environment of `make test-mmdet`."
    names = set(FURTHER)
    for method in folder.iterdir():
        configs = list(method.glob("*.py"))
        if configs and method.name not in (*NOT_METHODS, *TRACKERS):
            names.add(f"{method.name}/{min(configs, key=plainness).stem}")
    for name in sorted(names):
        yield Case(d2flops.Model(f"mmdet:{name}", label=name), SHAPE, explained=EXPLAINED)


if __name__ == "__main__":
    sys.exit(sweep(methods(), __doc__))
