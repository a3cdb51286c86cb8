"""A family in a package of its own, as a third party would write one."""

from pathlib import Path

from torch import nn

import d2flops
from d2flops.families import Anatomy, Subject

__version__ = "1.2"


class ToyDetector(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.trunk, self.scorer = nn.Conv2d(3, width, 1), nn.Linear(width, 2)

    def forward(self, *, pixels):
        points = self.trunk(pixels[None]).flatten(2)[0].T
        return self.scorer(points[points[:, 0] > 0][:5])


class ToySubject(Subject):
    anatomy = Anatomy(parts={"backbone": ["trunk"], "scoring": [""]}, box_heads=["scorer"])

    def prepare(self, image, resize):
        return super().prepare(image.resize((8, 6)) if resize else image, resize)

    def call(self, image, original, targets):
        return d2flops.Call(pixels=image)


class Toy(d2flops.Family):
    prefix = "toy"
    libraries = ("toy_family",)

    def owns(self, name):
        return name.endswith(".toy.yaml")

    def build(self, name, options):
        width = Path(name).read_text() if self.owns(name) else name
        return ToySubject(ToyDetector(int(width)))

    def adopt(self, model):
        return ToySubject(model) if isinstance(model, ToyDetector) else None
