"""A detectron2 project's own code."""

from detectron2.config import configurable
from detectron2.modeling import META_ARCH_REGISTRY
from torch import nn
from user_models import tiny


class StoresDevice(nn.Module):
    """As DETR's wrapper does, so `.to()` does not tell it where its images belong."""

    @configurable
    def __init__(self, *, device):
        super().__init__()
        self.device, self.backbone = device, tiny()

    @classmethod
    def from_config(cls, cfg):
        return {"device": cfg.MODEL.DEVICE}

    def forward(self, batched_inputs):
        return self.backbone(batched_inputs[0]["image"].to(self.device).float()[None])


def register():
    if "StoresDevice" not in META_ARCH_REGISTRY:
        META_ARCH_REGISTRY.register(StoresDevice)
