"""Choosing the images and the image size for which training needs the most memory."""

import heapq
from dataclasses import replace
from itertools import chain, cycle, islice
from typing import NamedTuple

from d2flops.data import synthetic
from d2flops.data.dataset import Annotation, ImageInfo, Size, UnreadableImage
from d2flops.data.targets import Targets
from d2flops.errors import InputError
from d2flops.families.recipes import Recipe
from d2flops.planning.plan import Plan
from d2flops.planning.samples import raise_unless_skipped
from d2flops.results.fit_data import MADE_UP_CROWD, Origin
from d2flops.settings import LARGEST_BATCH

# Sizes to try the resizing on: a photo, and proportions that reach both 800 and 1333.
_PROBES = ((480, 640), (600, 1000), (1000, 600), (640, 640))


class WorstBatches(NamedTuple):
    """The worst batch of any size. It takes the first of `images`, and repeats them if need be."""

    images: list[ImageInfo]
    size: Size
    mixes_orientations: bool
    size_origin: Origin
    is_made_up: bool
    images_in_one: int

    def images_of(self, batch_size: int) -> list[ImageInfo]:
        return self.images[: batch_size * self.images_in_one]

    def size_for(self, batch_size: int) -> Size:
        is_padded = self.mixes_orientations and batch_size > 1
        return (max(self.size), max(self.size)) if is_padded else self.size

    def plan_for(self, plan: Plan, batch_size: int) -> Plan:
        """The plan whose only sample is the worst batch of this size."""
        shape = self.size_for(batch_size)
        plan = plan.with_settings(shape=shape, batch_size=batch_size, num_inputs=batch_size)
        images = self.images_of(batch_size)
        if (count := self.images_in_one) > 1:
            every = cycle([_objects_at(image, shape) for image in images])
            mosaics = [list(chain.from_iterable(islice(every, count))) for _ in range(batch_size)]
            images = [ImageInfo("a mosaic", shape, objects=objects.copy) for objects in mosaics]
        return replace(plan, dataset=replace(plan.dataset, images=images))


def _objects_at(image: ImageInfo, size: Size) -> list[Annotation]:
    """The image's objects, scaled to `size`, so that none is lost to a crop."""
    return Targets.scaled(image.objects() if image.objects else [], image.size(), size).objects


def worst_batches(plan: Plan, recipe: Recipe) -> WorstBatches:
    given = plan.dataset.images[: plan.settings.num_inputs] if plan.settings.data else []
    if plan.settings.shape is not None:
        size, mixes, source = plan.settings.shape, False, Origin.USER
    elif recipe.size is not None:
        size, mixes, source = recipe.size, recipe.mixes_orientations, Origin.RECIPE
    else:
        size, mixes, source = _largest_input(plan, given), False, Origin.ASSUMED
    if crowded := _most_crowded(plan, given):
        return WorstBatches(crowded, size, mixes, source, False, recipe.images_in_one)
    first = synthetic.crowded_scene(size, MADE_UP_CROWD)
    scenes = [first, *(synthetic.scene(size, seed) for seed in range(1, LARGEST_BATCH))]
    return WorstBatches(scenes, size, mixes, source, True, recipe.images_in_one)


def _largest_input(plan: Plan, images: list[ImageInfo]) -> Size:
    """The largest size that the model's test-time resizing gives."""
    subject = plan.subject
    if images:
        originals = {image.size() for image in _readable(plan, images)}
        heights, widths = zip(*map(subject.input_size, originals), strict=True)
        return max(heights), max(widths)
    sizes = list(map(subject.input_size, _PROBES))
    if sizes[0] == _PROBES[0] and sizes[1] == _PROBES[1]:
        advice = "Pass `shape=`, or `data=`."
        raise InputError(f"This model does not say what size its images have. {advice}")
    return max(sizes, key=lambda size: size[0] * size[1])


def _readable(plan: Plan, images: list[ImageInfo]) -> list[ImageInfo]:
    readable = []
    for image in images:
        try:
            image.size()
            readable.append(image)
        except UnreadableImage as error:
            raise_unless_skipped(error, plan)
    if not readable:
        raise InputError(f"All the images in {plan.dataset.description} are unreadable.")
    return readable


def _most_crowded(plan: Plan, images: list[ImageInfo]) -> list[ImageInfo]:
    """The images with the most objects, in that order. Empty if none has any."""
    counts = [len(image.objects()) if image.objects else 0 for image in images]
    if not any(counts):
        return []
    most = heapq.nlargest(LARGEST_BATCH, range(len(images)), key=counts.__getitem__)
    return _readable(plan, [images[position] for position in most if counts[position]])
