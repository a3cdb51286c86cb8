"""What the small LazyConfigs share. They describe the same models as the yaml files."""

from detectron2 import data, modeling
from detectron2.config import LazyCall as L
from detectron2.data import transforms
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.backbone import BasicStem, BottleneckBlock

PYRAMID_WIDTH = 32
NUM_CLASSES = 3
DETECTIONS = 20
NORMALISATION = {"pixel_mean": (103.53, 116.28, 123.675), "pixel_std": (57.375, 57.12, 58.395)}

train = {"init_checkpoint": "", "device": "cuda", "seed": 0}

dataloader = {
    "test": L(data.build_detection_test_loader)(
        dataset=L(data.get_detection_dataset_dicts)(names="d2flops_synthetic", filter_empty=False),
        mapper=L(data.DatasetMapper)(
            is_train=False,
            augmentations=[L(transforms.ResizeShortestEdge)(short_edge_length=256, max_size=416)],
            image_format="BGR",
        ),
    )
}


def pyramid(features, top_block):
    """An FPN over a ResNet-50 at a quarter of its width."""
    stages = [
        L(modeling.ResNet.make_stage)(
            block_class=BottleneckBlock,
            num_blocks=blocks,
            stride_per_block=[2 if stage else 1] + [1] * (blocks - 1),
            in_channels=32 << stage if stage else 16,
            bottleneck_channels=16 << stage,
            out_channels=64 << stage,
            stride_in_1x1=True,
            norm="FrozenBN",
        )
        for stage, blocks in enumerate([3, 4, 6, 3])
    ]
    stem = L(BasicStem)(in_channels=3, out_channels=16, norm="FrozenBN")
    return L(modeling.FPN)(
        bottom_up=L(modeling.ResNet)(stem=stem, stages=stages, out_features=features, freeze_at=2),
        in_features=features,
        out_channels=PYRAMID_WIDTH,
        top_block=top_block,
    )


def anchors(strides):
    return L(DefaultAnchorGenerator)(
        sizes=[[16], [32], [64], [128], [256]],
        aspect_ratios=[0.5, 1.0, 2.0],
        strides=strides,
        offset=0.0,
    )
