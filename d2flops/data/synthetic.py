"""The built-in dataset of "scenes": seeded images of coloured polygons, with boxes and masks."""

import math
import random
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice

from PIL import Image, ImageDraw

from d2flops.data.dataset import Annotation, Dataset, ImageInfo, Size
from d2flops.results.method import DataKind, DataSource

NAME = "d2flops_synthetic"
_SCENES = 100
# A polygon's label is its number of corners, modulo 3. Each is named after its simplest shape.
_CLASSES = ("hexagon", "quadrilateral", "pentagon")
# Sizes that are common in COCO, repeated roughly by how common they are.
_SIZES = 3 * [(480, 640), (427, 640)]
_SIZES += [(640, 480), (375, 500), (640, 427), (612, 612), (360, 640), (333, 500)]


def scene_objects(size: Size, seed: int) -> list[Annotation]:
    """Makes 3 to 6 objects, small and large, so that every level of a feature pyramid gets some."""
    rng, (height, width) = random.Random(seed), size
    objects = []
    for radius in rng.sample([0.05, 0.08, 0.12, 0.2, 0.3, 0.45], rng.randint(3, 6)):
        x, y = rng.uniform(radius, 1 - radius), rng.uniform(radius, 1 - radius)
        corners = rng.randint(4, 8)
        angles = [2 * math.pi * corner / corners for corner in range(corners)]
        xs = [width * (x + radius * math.cos(angle)) for angle in angles]
        ys = [height * (y + radius * math.sin(angle)) for angle in angles]
        outline = [coordinate for point in zip(xs, ys, strict=True) for coordinate in point]
        label = corners % len(_CLASSES)
        objects.append(Annotation((min(xs), min(ys), max(xs), max(ys)), label, [outline]))
    return objects


def _draw(size: Size, seed: int) -> Image.Image:
    rng = random.Random(seed)
    image = Image.frombytes("RGB", (8, 8), rng.randbytes(8 * 8 * 3))
    image = image.resize(size[::-1], Image.Resampling.BILINEAR)
    for obj in scene_objects(size, seed):
        ImageDraw.Draw(image).polygon(obj.polygons[0], fill=tuple(rng.randbytes(3)))
    return image


def scene(size: Size, seed: int) -> ImageInfo:
    objects, draw = partial(scene_objects, size, seed), partial(_draw, size, seed)
    return ImageInfo(f"scene {seed}", size, objects=objects, draw=draw)


def crowded_scene(size: Size, num_objects: int) -> ImageInfo:
    """Makes a scene with exactly `num_objects` objects."""
    every = chain.from_iterable(scene_objects(size, seed) for seed in count())
    objects = list(islice(every, num_objects))
    return ImageInfo("a crowded scene", size, objects=objects.copy, draw=partial(_draw, size, 0))


def with_pixels(images: list[ImageInfo]) -> list[ImageInfo]:
    """Returns the images with synthetic pixels: a scene of its size is drawn for each."""
    return [
        one if one.draw else replace(one, draw=partial(_draw, one.size(), seed))
        for seed, one in enumerate(images)
    ]


def builtin_dataset() -> Dataset:
    rng = random.Random(0)
    sizes = rng.sample(_SIZES * math.ceil(_SCENES / len(_SIZES)), _SCENES)
    return _dataset(DataKind.SCENES, [scene(size, seed) for seed, size in enumerate(sizes)])


def one_scene(size: Size) -> Dataset:
    return _dataset(DataKind.ONE_SCENE, [scene(size, 0)])


def scenes_of_one_size(size: Size, count: int | None) -> Dataset:
    return _dataset(DataKind.SCENES, [scene(size, seed) for seed in range(count or _SCENES)])


def _dataset(kind: DataKind, scenes: list[ImageInfo]) -> Dataset:
    return Dataset(DataSource(kind, NAME), scenes, read_categories=partial(list, _CLASSES))
