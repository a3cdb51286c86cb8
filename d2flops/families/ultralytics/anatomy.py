"""Which layers of an Ultralytics network are its backbone, its neck and its head."""

from typing import Any

from d2flops.anatomy import Anatomy

# The keys of a training batch that hold no pixels.
_NOT_PIXELS = """batch_idx cls bboxes resized_shape keypoints masks sem_masks semantic_mask depth
    txt_feats""".split()


def anatomy_of(network: Any) -> Anatomy:
    """Follow the YAML. Its `head` section is the neck, and only its last layer is the head."""
    *layers, last = (f"model.{name}" for name, _ in network.model.named_children())
    description = getattr(network, "yaml", {})
    depth = len(description.get("backbone", ()))
    if depth + len(description.get("head", ())) != len(layers) + 1:  # changed since it was built
        return Anatomy({"head": [last]}, known_inputs=_NOT_PIXELS)
    parts = {"backbone": layers[:depth], "neck": layers[depth:], "head": [last, ""]}
    return Anatomy(parts, known_inputs=_NOT_PIXELS)
