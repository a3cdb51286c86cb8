"""Which modules of an mmdetection model are its backbone, neck, head and box heads."""

import re

from torch import nn

from d2flops.anatomy import Anatomy
from d2flops.families.layouts import anatomy_by_names

_BOX_HEAD = re.compile(r"(.*\.)?roi_head(\.\d+)?\.(bbox|mask|mask_iou|grid)_head(\.\d+)?")
_TEXT_ENCODER = re.compile(r"(.*\.)?(language_model|text_feat_map)")


def anatomy_of(model: nn.Module) -> Anatomy:
    """Find the parts by their usual names. The rest of a detector of mmdetection's is its head."""
    modules = dict(model.named_modules())
    parts = {part: list(names) for part, names in anatomy_by_names(model).parts.items()}
    for name in parts.get("backbone", ()):
        detector = name.rpartition(".")[0]
        if type(modules[detector]).__module__.startswith("mmdet."):
            parts["head"].append(detector)
    if text := list(filter(_TEXT_ENCODER.fullmatch, modules)):
        parts["text_encoder"] = text
    box_heads = [
        name
        for name, module in modules.items()
        if _BOX_HEAD.fullmatch(name) and not isinstance(module, nn.ModuleList)
    ]
    return Anatomy(parts, box_heads, known_inputs=["data_samples"])
