"""What a model's training does that bears on its memory."""

from typing import NamedTuple

from d2flops.data.dataset import Size

_MOST_OBLONG = 3


class Recipe(NamedTuple):
    """None is what the family does not know."""

    #: The largest image that training can make.
    size: Size | None = None
    #: A batch may hold wide and tall images, and is then padded to a square.
    mixes_orientations: bool = False
    #: "fp32", "fp16" or "bf16".
    precision: str | None = None
    #: "sgd" or "adam".
    optimizer: str | None = None
    #: It keeps a moving average of the weights on the device.
    keeps_an_average: bool = False
    #: How many images, with their objects, a mosaic or a mix-up makes into one.
    images_in_one: int = 1


def optimizer_kind(name: object) -> str | None:
    """By the state that it keeps for a parameter: one tensor as SGD does, or two as Adam does."""
    if name is None:
        return None
    text = str(getattr(name, "__name__", name)).lower()
    return "sgd" if any(kind in text for kind in ("sgd", "lars", "lion")) else "adam"


def fitted(limits: Size, before: Size | None = None) -> Size:
    """The bound on a size, after a crop to `limits`."""
    return limits if before is None else (min(limits[0], before[0]), min(limits[1], before[1]))


def within(short_side: int, long_side: int) -> Size:
    """The largest size with these limits. A config may set the second so high that it is none."""
    return min(short_side, long_side), min(long_side, _MOST_OBLONG * short_side)
