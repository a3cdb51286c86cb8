"""The GPUs that d2flops knows, as `cards.yaml` describes them."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from d2flops.errors import InputError

FILE = Path(__file__).with_name("cards.yaml")


class Conditions(msgspec.Struct, frozen=True):
    """A kind of run that a card was timed on."""

    is_half: bool
    training: bool
    least_batch_size: int


class Calibration(msgspec.Struct):
    """What `benchmarks/gpu_time.py` fitted to timings."""

    #: Efficiencies, as shares of the data sheet's peaks, and microseconds. See `timeline.py`.
    constants: dict[str, float]
    #: The factors on an estimate between which the real time lay, for models left out of the fit.
    range: tuple[float, float]
    sources: list[str] = []
    conditions: list[Conditions] = []


class Card(msgspec.Struct):
    """One GPU's data sheet. Peaks are dense, in TFLOPS, with sums kept in fp32."""

    name: str
    memory_gib: int
    gb_per_second: float
    fp32_tflops: float
    half_tflops: float
    #: None before Ampere, whose tensor cores take neither TF32 nor bf16.
    tf32_tflops: float | None
    data_sheet: str
    calibration: Calibration | None = None


class Cards(msgspec.Struct):
    """The whole file."""

    cards: dict[str, Card]
    #: Fitted to all the timings together. Its range is from leaving each card out in turn.
    any_card: Calibration


@cache
def known_cards() -> Cards:
    return msgspec.yaml.decode(FILE.read_bytes(), type=Cards)


def key_of(setting: str, name: Any) -> str:
    """The key of the card that a user names, as "rtx4090" is for "NVIDIA GeForce RTX 4090"."""
    cards = known_cards().cards
    plain = re.sub(r"nvidia|geforce|tesla|[\s_-]", "", str(name).lower())
    if found := cards.keys() & {plain, f"rtx{plain}"}:
        return found.pop()
    raise InputError(f"Unknown GPU {name!r}. For `{setting}=`, use one of: {', '.join(cards)}.")


def refuse_precision(key: str, precision: str) -> None:
    card = known_cards().cards[key]
    if precision == "bf16" and card.tf32_tflops is None:
        raise InputError(f'The {card.name} has no tensor cores for bf16. Use `precision="fp16"`.')
