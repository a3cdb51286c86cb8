from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from detectron2.modeling.backbone.fpn import LastLevelP6P7
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.meta_arch.retinanet import RetinaNet, RetinaNetHead

from .base_small import (
    DETECTIONS,
    NORMALISATION,
    NUM_CLASSES,
    PYRAMID_WIDTH,
    anchors,
    dataloader,
    pyramid,
    train,
)

model = L(RetinaNet)(
    backbone=pyramid(
        ["res3", "res4", "res5"], L(LastLevelP6P7)(in_channels=512, out_channels=PYRAMID_WIDTH)
    ),
    head=L(RetinaNetHead)(
        input_shape=[L(ShapeSpec)(channels=PYRAMID_WIDTH)] * 5,
        num_classes="${..num_classes}",
        num_anchors=3,
        conv_dims=[PYRAMID_WIDTH] * 2,
    ),
    head_in_features=["p3", "p4", "p5", "p6", "p7"],
    anchor_generator=anchors(strides=[8, 16, 32, 64, 128]),
    box2box_transform=L(Box2BoxTransform)(weights=[1.0] * 4),
    anchor_matcher=L(Matcher)(
        thresholds=[0.4, 0.5], labels=[0, -1, 1], allow_low_quality_matches=True
    ),
    num_classes=NUM_CLASSES,
    max_detections_per_image=DETECTIONS,
    **NORMALISATION,
)
