"""Guessing a model's backbone, neck, head and box heads from the names of its modules."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from torch import nn

from d2flops.anatomy import Anatomy, ancestors
from d2flops.torch_utils.wrappers import bare_names


class Layout(NamedTuple):
    """Regular expressions for the names of a detector's backbone and neck, relative to it."""

    backbone: str
    neck: str


_USUAL_LAYOUTS = (
    # A pyramid that is built around the backbone, and takes its name, as in YOLOX.
    Layout(r"backbone\.(backbone|bottom_up|trunk)", "backbone"),
    Layout(r"(\w+_)?backbone(_net)?", ""),
)
_NAMED_NECK = r"(.*\.)?(?!bottle_)(\w+_)?neck"
_NAME_OF_A_PYRAMID = r"(?i)(\w+_)?((bi|pa|nas)?fpn\d*|panet|feature_pyramid)|necks"
_CLASS_OF_A_PYRAMID = r"\w*(FPN|Fpn|FeaturePyramid(Network)?|(?<!Bottle)Neck)"
_USUAL_NECK = (
    r"pan|encoder|(encoder_)?input_proj(ection)?s?|(.*\.)?(pixel_decoder|transformer\.encoder)"
)
_USUAL_HEAD = (
    r"(\w*_)?(heads?|predictors?|classifier)|head_\w+|decoder|proposal_generator|rpn|criterion"
    r"|(\w*_)?(class|bbox|box|mask|query|tgt|refpoint|label)_(embed|embeddings?|enc|encoder)"
)
# How many wrappers, such as a trainer's `model`, are looked through.
_DEEPEST_DETECTOR = 2
_CLASSIFIER_HEAD = r"fc|classifier|heads?(_dist)?"
_LEAST_MODULES_OF_A_CLASSIFIER = 4
# In these libraries' detectors, all that is neither backbone nor neck is known to be its head.
_LIBRARIES = ("detectron2.", "torchvision.", "transformers.")
# R-CNNs have these names in every library.
_ROI_HEAD = r"(.*\.)?roi_heads?\.(box_(head|predictor)(\.\d+)?|(mask|keypoint)_head)"


def anatomy_by_names(
    model: nn.Module, layouts: Sequence[Layout] = (), known_inputs: Sequence[str] = ()
) -> Anatomy:
    """The anatomy by the first of `layouts` whose backbone exists, or else by the usual names."""
    bare = bare_names(model)
    modules = {bare[name]: module for name, module in model.named_modules(remove_duplicate=False)}
    detectors, parts = _detectors(modules, layouts), _classifier_parts(list(modules))
    # A classifier may have a `backbone` deep inside it, as a hybrid ViT does.
    if detectors and (not parts or detectors.keys() & {"", "model"}):
        parts = _detector_parts(modules, detectors)
    return Anatomy(parts, _box_heads(list(modules)), known_inputs)


def _matching(pattern: str, names: Iterable[str], parent: str = "") -> list[str]:
    """The names below the module `parent` whose remainder matches `pattern`."""
    start = re.escape(f"{parent}.") if parent else ""
    return list(filter(re.compile(f"{start}(?:{pattern})").fullmatch, filter(None, names)))


def _detectors(names: Collection[str], layouts: Sequence[Layout]) -> dict[str, Layout]:
    """The outermost modules with a backbone, and their layouts: one, or a teacher and student."""
    holders = dict.fromkeys(name.rpartition(".")[0] for name in names)
    for depth in range(_DEEPEST_DETECTOR + 1):
        found: dict[str, Layout] = {}
        for holder in (name for name in holders if len(ancestors(name)) == depth + 1):
            # With a neck beside it, the module `backbone` holds no pyramid.
            has_a_neck = _matching("neck", names, holder) and _matching("backbone", names, holder)
            for layout in _USUAL_LAYOUTS[1:] if has_a_neck else [*layouts, *_USUAL_LAYOUTS]:
                if _matching(layout.backbone, names, holder):
                    found.setdefault(holder, layout)
        if found:
            return found
    return {}


def _detector_parts(
    modules: dict[str, nn.Module], detectors: dict[str, Layout]
) -> dict[str, list[str]]:
    backbone: list[str] = []
    neck = _matching(_NAMED_NECK, modules)
    head: list[str] = []
    for detector, layout in detectors.items():
        backbone += _matching(layout.backbone, modules, detector)
        neck += _matching(layout.neck, modules, detector)
        neck += [
            name
            for name in _matching(_USUAL_NECK, modules, detector)
            if set(backbone).isdisjoint(ancestors(name))
        ]
        holders = ancestors(detector)
        for holder in holders:
            if type(modules[holder]).__module__.startswith(_LIBRARIES):
                head.append(holder)
            head += [
                name for name in _matching(_USUAL_HEAD, modules, holder) if name not in holders
            ]
        # A DETR's transformer also holds the layers that pick its queries.
        if _matching(r"transformer\.decoder", modules, detector):
            head += _matching("transformer", modules, detector)
    # A pyramid may have any name, but one inside a head, as in DETR's mask head, is the head's.
    taken = {*head, *_matching(_USUAL_HEAD, modules)} - {"", *detectors}
    neck += [
        name
        for name, module in modules.items()
        if re.fullmatch(_NAME_OF_A_PYRAMID, name.rpartition(".")[2])
        or re.fullmatch(_CLASS_OF_A_PYRAMID, type(module).__name__)
        if taken.isdisjoint(ancestors(name)) and name not in (*backbone, *detectors, "")
    ]
    return {"backbone": backbone, "neck": neck, "head": head}


def _classifier_parts(names: list[str]) -> dict[str, list[str]]:
    head = _matching(_CLASSIFIER_HEAD, names)
    if head and len(names) >= _LEAST_MODULES_OF_A_CLASSIFIER:
        return {"backbone": [""], "neck": _matching(_NAMED_NECK, names), "head": head}
    return {}


def _box_heads(names: list[str]) -> list[str]:
    """An R-CNN's heads. A box predictor is left out if a box head gets the same boxes first."""
    heads = _matching(_ROI_HEAD, names)
    return [
        name
        for name in heads
        if "box_predictor" not in name or name.replace("box_predictor", "box_head") not in heads
    ]
