"""Working out a model's anatomy from the names of its modules."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from d2flops.anatomy import Anatomy
from d2flops.runtime.wrappers import bare_names


class Layout(NamedTuple):
    """Patterns for the names of a detector's backbone and neck. The rest is its head."""

    backbone: str
    neck: str


_USUAL = Layout(r"(model\.)?backbone", r"(model\.)?(fpn|encoder|(encoder_)?input_proj(ection)?)")
_CLASSIFIER_HEAD = r"fc|classifier|heads?(_dist)?"
_LEAST_MODULES_OF_A_CLASSIFIER = 4
# R-CNNs have these names in every library.
_ROI_HEAD = r"(.*\.)?roi_heads?\.(box_(head|predictor)(\.\d+)?|(mask|keypoint)_head)"


def anatomy_by_names(
    model: nn.Module, layouts: Sequence[Layout] = (), known_inputs: Sequence[str] = ()
) -> Anatomy:
    """The first of `layouts` whose backbone exists gives the parts, and else the usual names do."""
    names = list(dict.fromkeys(bare_names(model).values()))
    return Anatomy(_parts(names, layouts), _box_heads(names), known_inputs)


def _matching(pattern: str, names: list[str]) -> list[str]:
    return list(filter(re.compile(pattern).fullmatch, names))


def _parts(names: list[str], layouts: Sequence[Layout]) -> dict[str, list[str]]:
    named_necks = _matching(r"(.*\.)?neck", names)
    # With a neck beside it, the module `backbone` holds no pyramid, and is the backbone whole.
    has_both = {"backbone", "neck"} <= set(names)
    for layout in [_USUAL] if has_both else [*layouts, _USUAL]:
        if backbone := _matching(layout.backbone, names):
            neck = _matching(layout.neck, names) + named_necks
            return {"backbone": backbone, "neck": neck, "head": [""]}
    head = _matching(_CLASSIFIER_HEAD, names)
    if head and len(names) >= _LEAST_MODULES_OF_A_CLASSIFIER:
        return {"backbone": [""], "neck": named_necks, "head": head}
    return {}


def _box_heads(names: list[str]) -> list[str]:
    """A predictor gets the boxes of the head before it, so it is listed only if there is none."""
    heads = _matching(_ROI_HEAD, names)
    return [
        name
        for name in heads
        if "box_predictor" not in name or name.replace("box_predictor", "box_head") not in heads
    ]
