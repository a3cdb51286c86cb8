from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from detectron2.modeling import GeneralizedRCNN, proposal_generator, roi_heads
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler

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

_LEVELS = ["p2", "p3", "p4", "p5"]


def _pooler(side):
    scales = [1 / 4, 1 / 8, 1 / 16, 1 / 32]
    return L(ROIPooler)(output_size=side, scales=scales, sampling_ratio=0, pooler_type="ROIAlignV2")


def _pooled(side):
    return L(ShapeSpec)(channels=PYRAMID_WIDTH, height=side, width=side)


model = L(GeneralizedRCNN)(
    backbone=pyramid(["res2", "res3", "res4", "res5"], L(LastLevelMaxPool)()),
    proposal_generator=L(proposal_generator.RPN)(
        in_features=[*_LEVELS, "p6"],
        head=L(proposal_generator.StandardRPNHead)(in_channels=PYRAMID_WIDTH, num_anchors=3),
        anchor_generator=anchors(strides=[4, 8, 16, 32, 64]),
        anchor_matcher=L(Matcher)(
            thresholds=[0.3, 0.7], labels=[0, -1, 1], allow_low_quality_matches=True
        ),
        box2box_transform=L(Box2BoxTransform)(weights=[1.0] * 4),
        batch_size_per_image=256,
        positive_fraction=0.5,
        pre_nms_topk=(200, 200),
        post_nms_topk=(100, 100),
    ),
    roi_heads=L(roi_heads.StandardROIHeads)(
        num_classes=NUM_CLASSES,
        batch_size_per_image=64,
        positive_fraction=0.25,
        proposal_matcher=L(Matcher)(thresholds=[0.5], labels=[0, 1]),
        box_in_features=_LEVELS,
        box_pooler=_pooler(7),
        box_head=L(roi_heads.FastRCNNConvFCHead)(
            input_shape=_pooled(7), conv_dims=[], fc_dims=[128] * 2
        ),
        box_predictor=L(roi_heads.FastRCNNOutputLayers)(
            input_shape=L(ShapeSpec)(channels=128),
            box2box_transform=L(Box2BoxTransform)(weights=[10.0, 10.0, 5.0, 5.0]),
            num_classes="${..num_classes}",
            test_score_thresh=0.05,
            test_topk_per_image=DETECTIONS,
        ),
        mask_in_features=_LEVELS,
        mask_pooler=_pooler(14),
        mask_head=L(roi_heads.MaskRCNNConvUpsampleHead)(
            input_shape=_pooled(14), num_classes="${..num_classes}", conv_dims=[32] * 3
        ),
    ),
    **NORMALISATION,
)
