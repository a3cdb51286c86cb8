"""Summing up the costs of a sequence's frames: the first, the steady cost and any growth."""

import statistics
from itertools import accumulate, pairwise

from d2flops.results.cost_data import SequenceCost

# In the later half of a sequence, noise alone sets this many new highs once in a thousand times.
_HIGHS_OF_A_TREND = 5


def sequence_cost(macs: list[int]) -> SequenceCost:
    """From each frame's MACs. The first half of the frames is the model's time to settle."""
    later = macs[max(len(macs) // 2, 1) :]
    if len(later) < 2:
        return SequenceCost(macs[0], macs[-1], later[0] if later else None, None)
    if _is_still_growing(macs, len(later)):
        slope = statistics.linear_regression(range(len(later)), later).slope
        if slope > 0:
            return SequenceCost(macs[0], macs[-1], None, slope)
    return SequenceCost(macs[0], macs[-1], statistics.mean(_steady_frames(macs, later)), 0.0)


def _is_still_growing(macs: list[int], later: int) -> bool:
    """Whether the cost keeps reaching new highs, and the next one is not overdue."""
    macs = macs[macs.index(min(macs)) :]  # a first frame may cost more than all the others
    highest = list(accumulate(macs, max))
    highs = [frame for frame in range(1, len(macs)) if highest[frame] > highest[frame - 1]]
    gaps = [after - before for before, after in pairwise(highs)]
    if not gaps or len(macs) - highs[-1] > max(gaps):
        return False
    return macs == highest or sum(n >= len(macs) - later for n in highs) >= _HIGHS_OF_A_TREND


def _steady_frames(macs: list[int], later: list[int]) -> list[int]:
    """The last period, as between key frames; or the level that a rise ended at; or `later`."""
    compared = len(later) - 1
    for period in range(1, len(macs) - compared + 1):
        if macs[-compared:] == macs[-compared - period : -period]:
            return macs[-period:]
    has_levelled_off = later == sorted(later) and later[-1] == later[-2]
    return later[-1:] if has_levelled_off else later
