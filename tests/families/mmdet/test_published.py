"""mmdetection's own models at full size."""

import pytest

import d2flops

pytestmark = pytest.mark.mmdet

SOFT_NMS = {"model.test_cfg.rcnn.nms": {"type": "soft_nms", "iou_threshold": 0.5}}
MASK_RCNN = "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py"
# At capacity, at 800x1280. mmcv's counter adds norms and activations: 239.32 G for RetinaNet.
MACS = [
    ("retinanet/retinanet_r50_fpn_1x_coco.py", {}, 238_536_058_880),
    ("faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", {}, 206_330_352_640),
    (MASK_RCNN, {}, 259_316_208_640),
    (MASK_RCNN, SOFT_NMS, 259_316_208_640),
    ("dino/dino-4scale_r50_8xb2-12e_coco.py", {}, 277_370_040_320),
]


@pytest.mark.parametrize(("name", "overrides", "macs"), MACS)
def test_from_the_api(name, overrides, macs):
    model = d2flops.Model(f"mmdet:{name}", overrides=overrides)
    report = d2flops.count(model, shape=(800, 1280))
    assert (report.macs.mean, report.uncounted) == (macs, {})
    assert report.to_dict()["unknown_branches"] == []


@pytest.mark.parametrize(("name", "overrides", "macs"), MACS)
def test_from_the_command(cli, name, overrides, macs):
    settings = [word for key, value in overrides.items() for word in ("--set", f"{key}={value}")]
    done = cli("analyze", f"mmdet:{name}", "--shape", "800x1280", "--format", "json", *settings)
    assert done.json["macs"]["mean"] == macs
