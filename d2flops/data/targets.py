"""Ground truth as tensors, at the size that the model is given."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from PIL import Image, ImageDraw

from d2flops.data.dataset import Size, Thing

#: What a run is to find.
Purpose = Literal["count", "memory", "time"]

_LEAST_SIDE = 1.0


@dataclass
class Targets:
    """One image's objects, in the forms that models take them in."""

    size: Size
    things: list[Thing]
    #: For memory and time, they should take the form that real training gives them.
    purpose: Purpose = "count"

    @classmethod
    def scaled(cls, things: list[Thing], original: Size, size: Size) -> "Targets":
        """Objects that end up outside the image or thinner than a pixel are dropped."""
        factors, limits = np.array(size[::-1]) / original[::-1], np.array(size[::-1])

        def points(values: list[float], width: int = 2) -> np.ndarray:
            rows = np.array(values[: len(values) // width * width], float).reshape(-1, width)
            rows[:, :2] = (rows[:, :2] * factors).clip(0, limits)
            return rows

        kept = []
        for thing in things:
            (left, top), (right, bottom) = points(list(thing.box)).tolist()
            if min(right - left, bottom - top) >= _LEAST_SIDE:
                polygons = [points(polygon).ravel().tolist() for polygon in thing.polygons]
                keypoints = points(thing.keypoints, 3).ravel().tolist() if thing.keypoints else []
                kept.append(Thing((left, top, right, bottom), thing.label, polygons, keypoints))
        return cls(size, kept)

    def boxes(self) -> torch.Tensor:
        """(N, 4): left, top, right, bottom."""
        return torch.tensor([thing.box for thing in self.things], dtype=torch.float32).view(-1, 4)

    def centred_boxes(self) -> torch.Tensor:
        """(N, 4): centre x, centre y, width, height."""
        low, high = self.boxes().split(2, dim=1)
        return torch.cat([(low + high) / 2, high - low], dim=1)

    def labels(self, classes: int) -> torch.Tensor:
        """Folded into the model's range, since any dataset may meet any model."""
        return torch.tensor([thing.label % max(classes, 1) for thing in self.things]).long()

    def masks(self) -> torch.Tensor:
        """(N, H, W). An object without an outline fills its box."""
        masks = torch.zeros(len(self.things), *self.size, dtype=torch.bool)
        for index, thing in enumerate(self.things):
            canvas = Image.new("1", self.size[::-1])
            for polygon in thing.polygons:
                ImageDraw.Draw(canvas).polygon(polygon, fill=1)
            if not thing.polygons:
                ImageDraw.Draw(canvas).rectangle(thing.box, fill=1)
            masks[index] = torch.from_numpy(np.array(canvas))
        return masks

    def outlines(self) -> list[list[list[float]]]:
        """Each object's polygons. One without any has its box."""

        def corners(left: float, top: float, right: float, bottom: float) -> list[float]:
            return [left, top, right, top, right, bottom, left, bottom]

        return [
            [polygon for polygon in thing.polygons if len(polygon) >= 6] or [corners(*thing.box)]
            for thing in self.things
        ]

    def keypoints(self, count: int) -> torch.Tensor:
        """(N, count, 3). An object without that many gets them all at its centre."""
        rows = [
            thing.keypoints if len(thing.keypoints) == 3 * count else [x, y, 2] * count
            for thing, (x, y, _, _) in zip(self.things, self.centred_boxes().tolist(), strict=True)
        ]
        return torch.tensor(rows, dtype=torch.float32).view(-1, count, 3)

    def label_map(self, classes: int) -> torch.Tensor:
        """(H, W) for semantic segmentation: the objects painted over class 0."""
        labels = torch.zeros(self.size, dtype=torch.int64)
        for mask, label in zip(self.masks(), self.labels(classes), strict=True):
            labels[mask] = label
        return labels
