"""Count every detector in transformers' mappings, each from a folder with its default config."""

import sys
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers
from sweeping import Case, sweep

import d2flops
from d2flops.families.transformers.config import detectors
from d2flops.families.transformers.hub import hub_closed

_OCR_BLOCK = {"reduce_channel": [1, 1, 0], "return_channel": [1, 1, 0]} | {
    f"{name}_{ratio}ratio": [kernel, 1, [side // 2 for side in kernel]]
    for ratio, long in (("long", 7), ("mid", 5), ("short", 3))
    for name, kernel in (
        ("vertical_long_to_small_conv", [long, 1]),
        ("horizontal_small_to_long_conv", [1, long]),
        ("symmetric_conv_long", [long, long]),
    )
}
_OCR = {
    "intraclass_block_config": _OCR_BLOCK,
    "scale_factor_list": [1, 2, 4, 8],
    "kernel_list": [3, 2, 2],
}
_FOUR_STAGES = {"model_type": "pp_lcnet_v3", "scale": 0.75, "out_indices": [2, 3, 4, 5]}
_REPVIT = {
    "model_type": "timm_wrapper",
    "architecture": "repvit_m1",
    "num_classes": 2,
    "model_args": {"features_only": True, "out_indices": [0, 1, 2, 3]},
}
# transformers itself cannot run these types' defaults, which lack a value or contradict each other.
COMPLETIONS = {
    "edgetam": {"vision_config": {"backbone_config": _REPVIT}},
    "lw_detr": {"projector_scale_factors": [1.0]},
    "pp_doclayout_v2": {"class_thresholds": [0.5, 0.5], "class_order": [0, 1]},
    "pp_ocrv5_server_det": _OCR,
    "pp_ocrv6_medium_det": _OCR
    | {"backbone_config": {"model_type": "hgnet_v2", "out_indices": [1, 2, 3, 4]}},
    "pp_ocrv6_small_det": {
        "backbone_config": _FOUR_STAGES,
        "layer_list_out_channels": [48, 96, 192, 384],
    },
}


def cases(root: Path) -> Iterator[Case]:
    """Save each detector's default config under `root`, with its `COMPLETIONS` if it has any."""
    for kind, name in detectors():
        with hub_closed():
            values = deepcopy(COMPLETIONS.get(kind, {}))
            config = transformers.AutoConfig.for_model(kind, architectures=[name], **values)
        config.save_pretrained(folder := root / f"{kind}-{name}")
        is_its_own = getattr(transformers, name).config_class is type(config)
        label = name if is_its_own else f"{name} ({kind})"
        if values:
            label += " (completed)"
        yield Case(d2flops.Model(f"hf:{folder}", label=label))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        sys.exit(sweep(cases(Path(scratch)), __doc__))
