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


class TorchvisionShortcuts(Subject):
    """The hooks of `TorchvisionDetector` that depend on whether its model is stock."""

    @cached_property
    def capacity_is_a_bound(self) -> bool:
        """True if the whole model is stock."""
        return _STOCK.made_all_of(self.model)

    def _resized(self, original: Size) -> Size:
        """The size that the model's stock transform resizes an image to, before it pads."""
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
        """The padded size, which is all that stock layers see of an image's size."""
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
        """Fix the size to `shape`. At capacity, also skip two stock steps that have no MACs.

        Pasting masks takes the boxes' sizes, which are unknown. Frozen batch norm is written as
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
