"""Summing up the costs of a sequence's frames: the first, the steady cost and any growth."""

import statistics

from d2flops.results.cost_data import SequenceCost

# Noise and key frames do not correlate this well with the frame's number.
_LEAST_CORRELATION = 0.9


def sequence_cost(macs: list[int]) -> SequenceCost:
    """From each frame's MACs. The first half of the frames is the model's time to settle."""
    later = macs[max(len(macs) // 2, 1) :]
    numbers, growth = range(len(later)), None
    if len(later) > 1:
        varies, growth = min(later) < max(later), 0.0
        never_falls = later == sorted(later)
        if varies and (never_falls or statistics.correlation(numbers, later) > _LEAST_CORRELATION):
            growth = statistics.linear_regression(numbers, later).slope
    steady = statistics.mean(later) if later and not growth else None
    return SequenceCost(macs[0], macs[-1], steady, growth)
