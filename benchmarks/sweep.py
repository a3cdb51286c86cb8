"""Count detectron2's zoo and torchvision's models, and print a table of their costs."""

import sys
from collections.abc import Iterator

import torchvision
from sweeping import Case, sweep

import d2flops
from d2flops.families.detectron2.zoo import zoo_folder

SHAPE = (800, 1216)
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


def zoo_models() -> Iterator[Case]:
    """Every complete config in detectron2's zoo, and PointRend."""
    if (zoo := zoo_folder()) is None:
        return
    for path in sorted(zoo.rglob("*")):
        name = path.relative_to(zoo).as_posix()
        is_fragment = "Base-" in name or name.startswith("common/")
        if path.suffix in (".yaml", ".py") and not is_fragment:
            if "torchvision_imagenet" not in name:  # a classifier, with ImageNet's own loader
                yield Case(d2flops.Model(name), SHAPE)
    yield Case(POINT_REND, SHAPE)


def torchvision_models() -> Iterator[Case]:
    """torchvision's detectors and segmenters at `SHAPE`, and its classifiers at their own size."""
    models = torchvision.models
    for family, shape in ((models.detection, SHAPE), (models.segmentation, SHAPE), (models, None)):
        for name in models.list_models(family):
            yield Case(d2flops.Model(f"torchvision:{name}"), shape)


if __name__ == "__main__":
    sys.exit(sweep([*zoo_models(), *torchvision_models()], __doc__))
