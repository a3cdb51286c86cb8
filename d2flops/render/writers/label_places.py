"""Placing the labels of a scatter plot so that they cover little. Lengths are in 1/72 inch.

The search uses no randomness and no time limit, so that an equal table gives an equal figure.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.path import Path
from matplotlib.transforms import Bbox

_SIDES = np.array([(1, 0), (-1, 0), (0, 1), (0, -1), (1, -1), (-1, 1), (1, 1), (-1, -1)])
#: How far a label may be from its point. A line leads to one that is not at the first distance.
_DISTANCES = 7, 15, 26
_MARKER_RADIUS = 4.5
# A place costs its distance, and these for each fault. A leader through a point misleads most.
_FOR_COVERED_AREA, _FOR_A_CROSSED_LINE, _FOR_A_NEAR_POINT, _FOR_A_CROSSED_BOX = 4, 14, 12, 300


class Place(NamedTuple):
    """Where a label is, and the line that leads there from its point."""

    box: Bbox
    leader: Path | None
    distance: float


def places_for(
    sizes: Sequence[np.ndarray], centres: np.ndarray, lines: list[Path], frame: Bbox
) -> list[Place]:
    """A place within `frame` for each label. Each is chosen again once all the others have one."""
    markers = [Bbox([centre, centre]).padded(_MARKER_RADIUS) for centre in centres]
    lines = [line for line in lines if len(line) > 1]
    places: dict[int, Place] = {}
    for number in [*range(len(centres))] * 2:
        places.pop(number, None)
        boxes = [marker for marker in markers if not marker.contains(*centres[number])]
        boxes += [place.box.padded(1) for place in places.values()]
        leaders = [place.leader for place in places.values() if place.leader is not None]
        choices = list(_choices(sizes[number], centres[number]))
        costs = _costs(choices, boxes, np.delete(centres, number, 0), lines + leaders, frame)
        places[number] = choices[costs.index(min(costs))]
    return [places[number] for number in range(len(centres))]


def _choices(size: np.ndarray, centre: np.ndarray) -> Iterator[Place]:
    for distance in _DISTANCES:
        for side in _SIDES:
            near = centre + side * distance / np.hypot(*side)
            leader = Path([centre, near]) if distance > _DISTANCES[0] else None
            # Above or below its point, a label may also slide to either side.
            for slide in (0,) if side[0] else (0, -0.85, 0.85):
                middle = near + (side + (slide, 0)) * size / 2
                yield Place(Bbox([middle - size / 2, middle + size / 2]), leader, distance)


def _costs(
    choices: list[Place], boxes: list[Bbox], points: np.ndarray, lines: list[Path], frame: Bbox
) -> list[float]:
    corners = np.array([box.extents for box in boxes]).reshape(-1, 4)

    def cost(place: Place) -> float:
        box, leader, distance = place
        outside = box.width * box.height - _shared_area(box, np.array([frame.extents]))
        if leader is None:  # the label could be taken for that of any point that is as near
            link = _FOR_A_NEAR_POINT * box.padded(distance).count_contains(points)
        else:
            link = _FOR_A_CROSSED_BOX * sum(map(leader.intersects_bbox, boxes))
        return (
            distance
            + round(_FOR_COVERED_AREA * (_shared_area(box, corners) + 3 * outside))
            + _FOR_A_CROSSED_LINE * sum(line.intersects_bbox(box, filled=False) for line in lines)
            + link
        )

    return list(map(cost, choices))


def _shared_area(box: Bbox, others: np.ndarray) -> float:
    """The area that a box shares with the others, each of which is a row (x0, y0, x1, y1)."""
    sides = np.minimum(box.max, others[:, 2:]) - np.maximum(box.min, others[:, :2])
    return float(sides.clip(0).prod(axis=1).sum())
