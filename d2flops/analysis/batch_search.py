"""Finding the largest batch that fits, with few counts."""

from collections.abc import Callable


def largest_batch(need: Callable[[int], int], available: int, first: int, most: int) -> int:
    """The size that fits where the next does not, or `most`. 0 if not even one image fits.

    `need` must not fall as the batch grows. It grows about linearly, so each guess is where the
    line through the two nearest counts meets `available`.
    """
    counted: dict[int, int] = {}
    fitting, too_large, size = 0, most + 1, first
    while True:
        counted[size] = need(size)
        if counted[size] <= available:
            fitting = size
        else:
            too_large = size
        if too_large == fitting + 1:
            return fitting
        size = min(max(_guess(counted, available), fitting + 1), too_large - 1)


def _guess(counted: dict[int, int], available: int) -> int:
    near, *others = sorted(counted, key=lambda size: (abs(counted[size] - available), -size))
    if not others:
        return 2 * near if counted[near] <= available else near // 2
    slope = (counted[near] - counted[others[0]]) / (near - others[0])
    if slope <= 0:  # something that does not grow with the batch still sets the peak
        return 2 * max(counted) if counted[near] <= available else min(counted) // 2
    return int(near + (available - counted[near]) / slope)
