"""Small versions of mmdetection's configs, and running them without d2flops."""

import re
import socket
from contextlib import contextmanager

import numpy as np
import pytest

RETINANET = "retinanet/retinanet_r50_fpn_1x_coco"
FASTER_RCNN = "faster_rcnn/faster-rcnn_r50_fpn_1x_coco"
MASK_RCNN = "mask_rcnn/mask-rcnn_r50_fpn_1x_coco"
DETR = "detr/detr_r50_8xb2-150e_coco"
YOLOX = "yolox/yolox_tiny_8xb8-300e_coco"
_WIDTHS = re.compile(r"\w*channels|embed_dims|num_feats")
_FEWER = {"max_per_img": 12, "num_queries": 12, "num": 16, "num_groups": 4}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Fail any test that would download something. A test file turns it on by importing it."""

    def refuse(*_, **__):
        pytest.fail("Something tried to reach the network.")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)


def bundled(name):
    from mmengine import Config

    from d2flops.families.mmdet.zoo import bundled_folder

    return Config.fromfile(bundled_folder() / f"{name}.py")


def _shrink(node, is_narrowed):
    for item in node if isinstance(node, list | tuple) else ():
        _shrink(item, is_narrowed)
    for key, value in node.items() if isinstance(node, dict) else ():
        if is_narrowed and _WIDTHS.fullmatch(key):
            node[key] = [n // 8 for n in value] if isinstance(value, list) else value // 8
        elif key in _FEWER:
            node[key] = _FEWER[key]
        _shrink(value, is_narrowed)


def small(name, folder, **changes):
    """Write a bundled config with an eighth of the channels, 12 boxes and images of up to 96x160.

    Returns its path. `a__b=1` sets the key a.b.
    """
    cfg = bundled(name)
    has_a_resnet = cfg.model.backbone.type == "ResNet"
    _shrink(cfg.model, has_a_resnet)
    if has_a_resnet:
        cfg.model.backbone.base_channels = 8
    if "DETR" in cfg.model.type:
        cfg.model.bbox_head.embed_dims = 32
    for step in cfg.test_dataloader.dataset.pipeline:
        if "scale" in step:
            step["scale"] = (160, 96)
    cfg.merge_from_dict({key.replace("__", "."): value for key, value in changes.items()})
    cfg.dump(path := str(folder / f"{name.rpartition('/')[2]}.py"))
    return path


@contextmanager
def mmdet_scope():
    from mmengine import DefaultScope

    with DefaultScope.overwrite_default_scope("mmdet"):
        yield


def built(path):
    """Build a config's model as a user would. Without `init_weights`, nothing is downloaded."""
    from mmdet.registry import MODELS
    from mmengine import Config

    cfg = Config.fromfile(path)
    with mmdet_scope():
        model = MODELS.build(cfg.model).eval()
    model.cfg = cfg
    # Their constructors leave these unusable.
    if hasattr(model, "level_embed"):
        model.level_embed.data.normal_()
    if type(model).__name__ == "SparseRCNN":
        model.rpn_head.init_weights()
    return model


def predicted(model, size):
    """Run mmdetection's own `inference_detector` on an image of noise."""
    from mmdet.apis import inference_detector

    with mmdet_scope():
        return inference_detector(
            model, np.random.default_rng(0).integers(0, 256, (*size, 3), "u1")
        )


def training_batch(size, images=1):
    """A batch as a data loader gives it, with one object in each image."""
    import torch
    from mmdet.structures import DetDataSample
    from mmdet.structures.mask import BitmapMasks
    from mmengine.structures import InstanceData

    def sample():
        metainfo = {"img_shape": size, "ori_shape": size, "scale_factor": (1, 1)}
        objects = InstanceData(
            bboxes=torch.tensor([[8.0, 8, 48, 40]]),
            labels=torch.tensor([1]),
            masks=BitmapMasks(np.ones((1, *size), "u1"), *size),
        )
        return DetDataSample(metainfo=metainfo, gt_instances=objects)

    pixels = [torch.randint(256, (3, *size), dtype=torch.uint8) for _ in range(images)]
    return {"inputs": pixels, "data_samples": [sample() for _ in pixels]}
