"""Tells the inputs that are image content from sizes, padding masks and ground truth.

Samples that differ only in their pixels cost the same in capacity mode, so only one is run.
"""

import re
from collections.abc import Collection, Hashable

import torch
from torch import nn

from d2flops.anatomy import Anatomy
from d2flops.torch_utils.call import Call, argument_names
from d2flops.torch_utils.objects import Indescribable, Path, describe, is_plain, map_tensors
from d2flops.torch_utils.wrappers import unwrapped

_DESCRIBES_THE_INPUT = re.compile(
    r"(.*_)?(sizes?|shapes?|scales?|factors?|info|len(gth)?s?|masks?|height|width|hw|wh)"
)
_GROUND_TRUTH = re.compile(r"targets?|(.*_)?labels?|gt_.*|annotations")
_LEAST_SIDE = 8
# They say which image a sample is, and have no bearing on its cost.
_IDENTIFIERS = frozenset({"file_name", "image_id"})


class PixelInputs:
    """Says which of a model's input tensors hold pixels."""

    def __init__(self, model: nn.Module, anatomy: Anatomy) -> None:
        #: The names, keys and positions of the inputs that are known to hold pixels.
        self.stated: Collection[str | int] = ()
        self._argument_names = argument_names(unwrapped(model))
        self._known_inputs = frozenset(anatomy.known_inputs)

    def holds_pixels(self, tensor: torch.Tensor, path: Path) -> bool:
        """Judge by type, shape and name. `path` leads to the tensor from `(args, kwargs)`."""
        is_stated = len(path) == 2 and path[1] in self.stated
        if path[0] == 0 and path[1] < len(self._argument_names):
            path = (self._argument_names[path[1]], *path[2:])
        if is_stated or (isinstance(path[-1], str) and path[-1] in self.stated):
            return True
        if tensor.dtype is torch.bool or not self._known_inputs.isdisjoint(path):
            return False
        names = [part.lower() for part in path if isinstance(part, str)] or [""]
        if is_an_image(tensor, is_named_mask="mask" in names[-1]):
            return True
        if _DESCRIBES_THE_INPUT.fullmatch(names[-1]) or any(map(_GROUND_TRUTH.fullmatch, names)):
            return False
        least_dimensions = 2 if tensor.dtype is torch.uint8 else 3
        return tensor.is_floating_point() or tensor.is_complex() or tensor.ndim >= least_dimensions

    def signature_of(self, call: Call) -> Hashable:
        """A key that samples share if only their pixels and names differ. None if unsure."""
        try:
            inputs = map_tensors((call.args, call.kwargs), self._without_pixels)
            return describe(inputs, id, _IDENTIFIERS)
        except (Indescribable, TypeError, RuntimeError):
            return None

    def _without_pixels(self, tensor: torch.Tensor, path: Path) -> Hashable:
        if not is_plain(tensor):  # the cost of a sparse tensor follows from what it stores
            raise Indescribable
        layout = tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad
        if self.holds_pixels(tensor, path):
            return layout
        return layout, hash(tensor.detach().cpu().contiguous().numpy().tobytes())


def is_an_image(tensor: torch.Tensor, is_named_mask: bool = False) -> bool:
    """Whether it has an image's type and shape. If named a mask, it must be a batch in colour."""
    if tensor.is_nested or tensor.ndim < 3:
        return False
    channels, *sides = tensor.shape[-3:]
    if not (tensor.is_floating_point() or tensor.dtype is torch.uint8):
        return False
    if is_named_mask and (channels != 3 or tensor.ndim == 3):
        return False
    # A few boxes for each of 1 or 3 images have a short last side.
    return min(sides) > 1 if tensor.ndim > 3 else channels in (1, 3) and min(sides) >= _LEAST_SIDE
