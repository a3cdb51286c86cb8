"""Made-up proposals, for a Fast R-CNN, which has no network that makes them."""

import random

import torch

from d2flops.data.dataset import Size

DEFAULT_PROPOSALS = 1000


def made_up_boxes(size: Size, count: int) -> torch.Tensor:
    """Random boxes inside an image of this size, as (count, 4): left, top, right, bottom."""
    draws = torch.rand(count, 4, generator=torch.Generator().manual_seed(random.getrandbits(32)))
    corners = torch.cat([draws[:, :2] / 2, (draws[:, :2] + draws[:, 2:].clamp(min=0.1)) / 2], dim=1)
    return corners * torch.tensor(size[::-1] * 2)


def note_on_proposals(count: int) -> str:
    return (
        f"The model has no proposal generator, so it was given {count} made-up proposals for each "
        "image."
    )
