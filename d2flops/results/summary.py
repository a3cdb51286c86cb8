"""The mean, spread and range of a figure over many samples."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Summary:
    """Mean, population standard deviation and range of a count."""

    mean: int | float  # exact where all the samples are equal
    std: float
    min: int
    max: int

    @classmethod
    def constant(cls, value: int) -> "Summary":
        return cls(value, 0.0, value, value)

    def scaled(self, factor: int) -> "Summary":
        return Summary(factor * self.mean, factor * self.std, factor * self.min, factor * self.max)


@dataclass
class Moments:
    """Running sums in exact integers, so neither order nor sharding changes a `Summary`."""

    count: int = 0
    total: int = 0
    squares: int = 0
    low: int = 0
    high: int = 0

    def add(self, value: int, times: int = 1) -> None:
        self.low = min(self.low, value) if self.count else value
        self.high = max(self.high, value)
        self.count += times
        self.total += value * times
        self.squares += value * value * times

    def merge(self, other: "Moments") -> None:
        self.low = min(self.low, other.low) if self.count else other.low
        self.high = max(self.high, other.high)
        self.count += other.count
        self.total += other.total
        self.squares += other.squares

    def summary(self, samples: int) -> Summary:
        """Summarise over `samples` samples. Those that added no value count as zeros."""
        low = self.low if self.count == samples else 0
        if low == self.high:
            return Summary.constant(low)
        std = math.sqrt(samples * self.squares - self.total**2) / samples
        return Summary(self.total / samples, std, low, self.high)
