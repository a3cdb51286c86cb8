"""The parts of transformers' detectors, by the names that it gives their modules."""

import re

from torch import nn

from d2flops.anatomy import Anatomy, ancestors
from d2flops.families.layouts import Layout, anatomy_by_names
from d2flops.families.transformers.config import is_a_detector
from d2flops.torch_utils.wrappers import bare_names

#: The backbone and the neck of models like Mask2Former. Those like DETR have the usual names.
LAYOUTS = [Layout(r"pixel_level_module\.encoder", "pixel_level_module")]
#: Arguments that hold no pixels, whatever their shapes and types.
KNOWN_INPUTS = ("labels", "mask_labels", "pixel_mask", "text_inputs", "input_points", "input_boxes")

# The modules that only hold a bare model, for a head to be added to it.
_HOLDERS = r"((model|detr|owlvit|owlv2)\.)*"
_NAMES = {
    "backbone": (
        r"(vision_)?backbone|conv_encoder|vision_(model|encoder)|visual_projection|vit"
        r"|pixel_level_module\.encoder"
        r"|embeddings|layers|layernorm|rotary_emb"  # EoMT is one ViT, with nothing around it
    ),
    "neck": (
        r"((vision_encoder|backbone)\.)?(neck|projector)|(detr_)?encoder|pixel_level_module|layer"
        r"|(conv_encoder\.)?((encoder_)?input_proj(ection|_vision)?|fusion_proj)"
        r"|mask_decoder\.pixel_decoder"
    ),
    "text_encoder": r"(text|language|task)_(backbone|model|encoder|projection|mapper)",
}


def detector_anatomy(model: nn.Module) -> Anatomy:
    """Find a detector's parts. All else is its head, except what a user's subclass has added."""
    bare = bare_names(model)
    modules = {bare[name]: module for name, module in model.named_modules(remove_duplicate=False)}
    parts = {
        part: list(filter(re.compile(f"{_HOLDERS}(?:{pattern})").fullmatch, modules))
        for part, pattern in _NAMES.items()
    }
    head = [""] if _is_from_transformers(model) else _heads_of_a_subclass(model, modules)
    named = {name for names in parts.values() for name in names}
    parts["head"] = [name for name in head if named.isdisjoint(ancestors(name))]
    in_order = {part: parts[part] for part in ("backbone", "neck", "head", "text_encoder")}
    return Anatomy(in_order, known_inputs=KNOWN_INPUTS)


def with_inner_detectors(anatomy: Anatomy, wrapper: nn.Module) -> Anatomy:
    """Add the parts of any detector that a wrapper, such as a trainer's module, holds."""
    bare = bare_names(wrapper)
    # A detector inside a backbone or a neck belongs to that part.
    taken = {*anatomy.parts.get("backbone", ()), *anatomy.parts.get("neck", ())}
    for name, module in wrapper.named_modules():
        if taken.isdisjoint(ancestors(bare[name])) and is_a_detector(module):
            taken.add(bare[name])
            parts = {
                part: [".".join(filter(None, (bare[name], inner))) for inner in modules]
                for part, modules in detector_anatomy(module).parts.items()
            }
            anatomy = anatomy.with_parts(parts)
    return anatomy


def _is_from_transformers(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.")


def _heads_of_a_subclass(model: nn.Module, modules: dict[str, nn.Module]) -> list[str]:
    children = (name for name in modules if len(ancestors(name)) == 2)
    usual = anatomy_by_names(model, LAYOUTS).parts.get("head", ())
    return [*usual, *(name for name in children if _is_from_transformers(modules[name]))]
