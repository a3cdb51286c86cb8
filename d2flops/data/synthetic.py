"""The built-in dataset: seeded scenes of coloured polygons, with boxes and masks."""

import math
import random
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice

from PIL import Image, ImageDraw

from d2flops.data.dataset import Dataset, Picture, Size, Thing

NAME = "d2flops_synthetic"
_SCENES = 100
# A polygon's label is its number of corners, modulo 3. Each is named after its simplest shape.
_CLASSES = ("hexagon", "quadrilateral", "pentagon")
# Sizes that are common in COCO, repeated roughly by how common they are.
_SIZES = 3 * [(480, 640), (427, 640)] + [
    (640, 480),
    (375, 500),
    (640, 427),
    (612, 612),
    (360, 640),
    (333, 500),
]


def scene_things(size: Size, seed: int) -> list[Thing]:
    """Small and large objects, so that every level of a feature pyramid gets some."""
    rng, (height, width) = random.Random(seed), size
    things = []
    for reach in rng.sample([0.05, 0.08, 0.12, 0.2, 0.3, 0.45], rng.randint(3, 6)):
        x, y, corners = (
            rng.uniform(reach, 1 - reach),
            rng.uniform(reach, 1 - reach),
            rng.randint(4, 8),
        )
        angles = [2 * math.pi * corner / corners for corner in range(corners)]
        xs = [width * (x + reach * math.cos(angle)) for angle in angles]
        ys = [height * (y + reach * math.sin(angle)) for angle in angles]
        outline = [coordinate for point in zip(xs, ys, strict=True) for coordinate in point]
        label = corners % len(_CLASSES)
        things.append(Thing((min(xs), min(ys), max(xs), max(ys)), label, [outline]))
    return things


def _draw(size: Size, seed: int) -> Image.Image:
    rng = random.Random(seed)
    image = Image.frombytes("RGB", (8, 8), rng.randbytes(8 * 8 * 3))
    image = image.resize(size[::-1], Image.Resampling.BILINEAR)
    for thing in scene_things(size, seed):
        ImageDraw.Draw(image).polygon(thing.polygons[0], fill=tuple(rng.randbytes(3)))
    return image


def scene(size: Size, seed: int) -> Picture:
    things, draw = partial(scene_things, size, seed), partial(_draw, size, seed)
    return Picture(f"scene {seed}", size, things=things, draw=draw)


def crowd(size: Size, objects: int) -> Picture:
    """A scene with exactly this many objects."""
    every = chain.from_iterable(scene_things(size, seed) for seed in count())
    things = list(islice(every, objects))
    return Picture("a crowded scene", size, things=things.copy, draw=partial(_draw, size, 0))


def with_pixels(pictures: list[Picture]) -> list[Picture]:
    """Those that have a size alone get a scene of that size."""
    return [
        one if one.draw else replace(one, draw=partial(_draw, one.size(), seed))
        for seed, one in enumerate(pictures)
    ]


def builtin_dataset() -> Dataset:
    rng = random.Random(0)
    sizes = rng.sample(_SIZES * math.ceil(_SCENES / len(_SIZES)), _SCENES)
    pictures = [scene(size, seed) for seed, size in enumerate(sizes)]
    return _dataset(f"the built-in synthetic scenes ({NAME})", pictures)


def one_scene(size: Size) -> Dataset:
    return _dataset("one synthetic scene", [scene(size, 0)])


def _dataset(description: str, scenes: list[Picture]) -> Dataset:
    return Dataset(description, scenes, read_categories=partial(list, _CLASSES))
