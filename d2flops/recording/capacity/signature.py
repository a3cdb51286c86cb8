"""Tells which samples must cost the same in capacity mode, so that only one of them is run."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from d2flops.recording.capacity.placeholders import is_plain
from d2flops.recording.taint.pixels import PixelInputs
from d2flops.torch_utils.call import Call
from d2flops.torch_utils.objects import Indescribable, Path, describe, map_tensors

# They say which image a sample is, and have no bearing on its cost.
_IDENTIFIERS = frozenset({"file_name", "image_id"})


def signature_of(call: Call, pixels: PixelInputs) -> Hashable:
    """A key that samples share if only their pixels and names differ. None if we cannot tell."""

    def without_pixels(tensor: Tensor, path: Path) -> Any:
        if not is_plain(tensor):  # the cost of a sparse tensor follows from what it stores
            raise Indescribable
        layout = tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad
        if pixels.holds_pixels(tensor, path):
            return layout
        return layout, hash(tensor.detach().cpu().contiguous().numpy().tobytes())

    try:
        return describe(map_tensors((call.args, call.kwargs), without_pixels), id, _IDENTIFIERS)
    except (Indescribable, TypeError, RuntimeError):
        return None
