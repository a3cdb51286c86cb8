"""Ground truth as tensors, at the size that the model is given."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from PIL import Image, ImageDraw

from d2flops.data.dataset import Annotation, Size

#: What a run is to find.
Purpose = Literal["count", "memory", "time"]

_LEAST_SIDE = 1.0


@dataclass
class Targets:
    """One image's objects, in the forms that models take them in."""

    size: Size
    objects: list[Annotation]
    #: For memory and time, they should take the form that real training gives them.
    purpose: Purpose = "count"

    @classmethod
    def scaled(cls, objects: list[Annotation], original: Size, size: Size) -> "Targets":
        """Objects that end up outside the image or thinner than a pixel are dropped."""
        factors, limits = np.array(size[::-1]) / original[::-1], np.array(size[::-1])

        def points(values: list[float], width: int = 2) -> np.ndarray:
            rows = np.array(values[: len(values) // width * width], float).reshape(-1, width)
            rows[:, :2] = (rows[:, :2] * factors).clip(0, limits)
            return rows

        kept = []
        for obj in objects:
            (left, top), (right, bottom) = points(list(obj.box)).tolist()
            if min(right - left, bottom - top) >= _LEAST_SIDE:
                polygons = [points(polygon).ravel().tolist() for polygon in obj.polygons]
                keypoints = points(obj.keypoints, 3).ravel().tolist() if obj.keypoints else []
                kept.append(Annotation((left, top, right, bottom), obj.label, polygons, keypoints))
        return cls(size, kept)

    def boxes(self) -> torch.Tensor:
        """(N, 4): left, top, right, bottom."""
        return torch.tensor([obj.box for obj in self.objects], dtype=torch.float32).view(-1, 4)

    def centred_boxes(self) -> torch.Tensor:
        """(N, 4): centre x, centre y, width, height."""
        low, high = self.boxes().split(2, dim=1)
        return torch.cat([(low + high) / 2, high - low], dim=1)

    def labels(self, classes: int) -> torch.Tensor:
        """Folded into the model's range, since any dataset may meet any model."""
        return torch.tensor([obj.label % max(classes, 1) for obj in self.objects]).long()

    def masks(self) -> torch.Tensor:
        """(N, H, W). An object without an outline fills its box."""
        masks = torch.zeros(len(self.objects), *self.size, dtype=torch.bool)
        for index, obj in enumerate(self.objects):
            canvas = Image.new("1", self.size[::-1])
            for polygon in obj.polygons:
                ImageDraw.Draw(canvas).polygon(polygon, fill=1)
            if not obj.polygons:
                ImageDraw.Draw(canvas).rectangle(obj.box, fill=1)
            masks[index] = torch.from_numpy(np.array(canvas))
        return masks

    def outlines(self) -> list[list[list[float]]]:
        """Each object's polygons. One without any has its box."""

        def corners(left: float, top: float, right: float, bottom: float) -> list[float]:
            return [left, top, right, top, right, bottom, left, bottom]

        return [
            [polygon for polygon in obj.polygons if len(polygon) >= 6] or [corners(*obj.box)]
            for obj in self.objects
        ]

    def keypoints(self, count: int) -> torch.Tensor:
        """(N, count, 3). An object without that many gets them all at its centre."""
        rows = [
            obj.keypoints if len(obj.keypoints) == 3 * count else [x, y, 2] * count
            for obj, (x, y, _, _) in zip(self.objects, self.centred_boxes().tolist(), strict=True)
        ]
        return torch.tensor(rows, dtype=torch.float32).view(-1, count, 3)

    def label_map(self, classes: int) -> torch.Tensor:
        """(H, W) for semantic segmentation: the objects painted over class 0."""
        labels = torch.zeros(self.size, dtype=torch.int64)
        for mask, label in zip(self.masks(), self.labels(classes), strict=True):
            labels[mask] = label
        return labels
