"""The shortcuts that capacity mode takes for a stock detector: torchvision's unchanged code."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any

from d2flops.costs import FORMULAS, CountedOp, Record, Shape
from d2flops.data.dataset import Size, padded
from d2flops.families.stock import Library, treats_sides_alike
from d2flops.families.subject import Subject
from d2flops.recording.events import Event, InputSize

_STOCK = Library("torchvision.models", "torchvision.ops")


class DetectorShortcuts(Subject):
    """The hooks of `TorchvisionDetector` that depend on whether its model is stock."""

    @cached_property
    def capacity_is_a_bound(self) -> bool:
        """It is for torchvision's own detectors, if they are made of its own layers."""
        return _STOCK.made_all_of(self.model)

    def _resized(self, original: Size) -> Size:
        """What a stock transform makes of a size, before it pads."""
        transform: Any = self.model.transform
        if transform.fixed_size is not None:
            return transform.fixed_size[1], transform.fixed_size[0]
        scale = min(transform.min_size[-1] / min(original), transform.max_size / max(original))
        return int(original[0] * scale), int(original[1] * scale)

    def _padded(self, original: Size) -> Size:
        transform: Any = self.model.transform
        return padded(self._resized(original), transform.size_divisible)

    @cached_property
    def _treats_sides_alike(self) -> bool:
        return treats_sides_alike(self.model)

    def cost_key(self, original: Size) -> Hashable:
        """After a stock transform, stock layers see only the padded image."""
        if not self.capacity_is_a_bound:
            return original
        size = self._padded(original)
        return tuple(sorted(size)) if self._treats_sides_alike else size

    def size_events(self, original: Size) -> tuple[Event, ...]:
        """The padded size, and the resizing itself, which the fvcore metric prices."""
        if not self.capacity_is_a_bound:
            return ()
        resized = Record((), (Shape((self.channels, *self._resized(original))),))
        (cost,) = FORMULAS["aten::upsample_bilinear2d"](resized)
        return InputSize(*self._padded(original)), CountedOp("transform", cost)

    def adjust(self, mode: str, shape: Size | None) -> None:
        """At capacity, two steps that hold no contraction are skipped, if they are stock.

        Pasting masks has the size of the boxes, which is unknown. Frozen batch norm is written as
        a dozen free operators, which would be half of all that a ResNet runs.
        """
        from torchvision.ops import FrozenBatchNorm2d

        if mode == "capacity" and self.capacity_is_a_bound:
            for module in self.model.modules():
                if type(module) is FrozenBatchNorm2d:
                    vars(module)["forward"] = lambda features: features
        transform = self.model.get_submodule("transform")
        if mode == "capacity" and _STOCK.made(self.model) and _STOCK.made(transform):
            vars(transform)["postprocess"] = lambda detections, *_: detections
        if shape is not None:
            vars(transform)["fixed_size"] = shape[::-1]
