"""The shortcuts that capacity mode takes for a stock model: detectron2's unchanged code."""

from collections.abc import Hashable
from functools import cached_property, partial
from typing import Any

from d2flops.data.dataset import Size, padded
from d2flops.families.stock import Library, treats_sides_alike
from d2flops.families.subject import Subject
from d2flops.recording.events import Event, InputSize

_STOCK = Library(
    "detectron2.modeling", "detectron2.layers", "detectron2.structures", "torchvision.ops"
)
_DETECTORS = ("GeneralizedRCNN", "ProposalNetwork", "RetinaNet", "FCOS")


class Detectron2Shortcuts(Subject):
    """The hooks of `Detectron2Subject` that depend on whether its model is stock."""

    @cached_property
    def _is_a_stock_detector(self) -> bool:
        """If so, it uses an image's original size only to rescale the final boxes and masks."""
        return type(self.model).__name__ in _DETECTORS and _STOCK.made(self.model)

    @cached_property
    def capacity_is_a_bound(self) -> bool:
        """True if the whole model is stock."""
        return _STOCK.made_all_of(self.model)

    @property
    def _sees_only_the_padded_size(self) -> bool:
        return self._is_a_stock_detector and self.capacity_is_a_bound

    @cached_property
    def _treats_sides_alike(self) -> bool:
        return treats_sides_alike(self.model)

    def _padded(self, original: Size) -> Size:
        backbone: Any = self.model.backbone
        constraints = getattr(backbone, "padding_constraints", {})
        side = constraints.get("square_size", 0)
        size = (side, side) if side > 0 else self.input_size(original)
        return padded(size, constraints.get("size_divisibility", backbone.size_divisibility))

    def cost_key(self, original: Size) -> Hashable:
        """The padded size, for stock layers: the size before padding only clips their boxes."""
        if self._sees_only_the_padded_size:
            size = self._padded(original)
            return tuple(sorted(size)) if self._treats_sides_alike else size
        return self.input_size(original) if self._is_a_stock_detector else original

    def size_events(self, original: Size) -> tuple[Event, ...]:
        return (InputSize(*self._padded(original)),) if self._sees_only_the_padded_size else ()

    def adjust(self, mode: str, shape: Size | None) -> None:
        """At capacity, skip pasting masks: it has no MACs, and the boxes' sizes are unknown."""
        model: Any = self.model
        is_stock = self._is_a_stock_detector  # asked now, before the model is wrapped
        if mode == "capacity" and is_stock and hasattr(model, "roi_heads"):
            vars(model)["inference"] = partial(model.inference, do_postprocess=False)
