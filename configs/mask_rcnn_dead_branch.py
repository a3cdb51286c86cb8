"""The small Mask R-CNN with a planted bug, for `d2flops unused`. See docs/unused.md."""

from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from torch import nn

from .mask_rcnn_small import dataloader, model, train


class PredictorWithDeadBranch(FastRCNNOutputLayers):
    def __init__(self, input_shape, **kwargs):
        super().__init__(input_shape, **kwargs)
        self.iou_pred = nn.Linear(input_shape.channels, 1)  # built, but `forward` never calls it


model.roi_heads.box_predictor._target_ = PredictorWithDeadBranch
