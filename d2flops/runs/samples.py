"""A model's inputs for the planned data."""

from collections.abc import Iterator
from itertools import islice

import torch
from PIL import Image

from d2flops.data.pictures import Picture, Thing, UnreadableImage
from d2flops.data.synthetic import scene_things
from d2flops.data.targets import Targets
from d2flops.errors import InputError
from d2flops.runs.plan import Plan
from d2flops.runtime.call import Call, as_call, first_float_weight
from d2flops.runtime.objects import map_tensors
from d2flops.runtime.randomness import seed_everything


def sample_for(plan: Plan, picture: Picture, index: int, things: list[Thing] | None = None) -> Call:
    """Also seeds what follows by `index`, so that it does not matter which process runs it.

    `things` replace the picture's own annotations. Where it has none, objects are made up.
    """
    seed_everything(plan.seed + index)
    subject, shape, original = plan.subject, plan.settings.shape, picture.size()
    if plan.mode == "measured":
        pixels = picture.pixels()
        if shape is not None:
            pixels = pixels.resize(shape[::-1], Image.Resampling.BILINEAR)
        image = subject.prepared(pixels, resize=shape is None)
    else:
        size = shape or subject.input_size(original)
        image = torch.zeros((), dtype=subject.pixel_type).expand(subject.channels, *size)
    targets = None
    if plan.settings.training and subject.takes_targets:
        if things is None:
            things = picture.things() if picture.things else scene_things(original, index)
        targets = Targets.scaled(things, original, (image.shape[-2], image.shape[-1]))
    weight = first_float_weight(subject.model)
    if image.is_floating_point():
        image = image.to(weight.dtype)
    call = as_call(subject.call(image, shape or original, targets))
    if weight.device.type == "cpu":
        return call
    return map_tensors(call, lambda tensor, _: tensor.to(weight.device))


def loader_samples(plan: Plan, limit: int | None) -> Iterator[Call]:
    """The batches of a config's own data loader."""
    assert plan.dataset.loader is not None
    seed_everything(plan.seed)
    return (Call(batch) for batch in islice(plan.dataset.loader, limit))


def raise_unless_skipped(error: UnreadableImage, plan: Plan) -> None:
    if not plan.settings.skip_unreadable:
        raise InputError(f"{error} `skip_unreadable=True` leaves such images out.") from error
