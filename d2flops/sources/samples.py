"""A model's inputs for one picture."""

import torch
from PIL import Image

from d2flops.runtime.call import Call, first_float_weight
from d2flops.runtime.objects import map_tensors
from d2flops.sources.data.pictures import Picture, Thing
from d2flops.sources.data.synthetic import scene_things
from d2flops.sources.data.targets import Targets
from d2flops.sources.models.subject import Subject
from d2flops.sources.seeding import seed_everything


def sample_for(
    subject: Subject,
    picture: Picture,
    index: int,
    *,
    with_pixels: bool,
    training: bool,
    things: list[Thing] | None = None,
) -> Call:
    """Also seeds what follows by `index`, so that it does not matter which process runs it.

    `things` replace the picture's own annotations. Where it has none, objects are made up.
    """
    seed_everything(subject.seed + index)
    original = picture.size()
    if with_pixels:
        pixels = picture.pixels()
        if subject.shape is not None:
            pixels = pixels.resize(subject.shape[::-1], Image.Resampling.BILINEAR)
        image = subject.prepare(pixels)
    else:
        size = subject.shape or subject.input_size(original)
        image = torch.zeros((), dtype=subject.pixel_type).expand(subject.channels, *size)
    targets = None
    if training and subject.takes_targets:
        if things is None:
            things = picture.things() if picture.things else scene_things(original, index)
        targets = Targets.scaled(things, original, (image.shape[-2], image.shape[-1]))
    weight = first_float_weight(subject.model)
    if image.is_floating_point():
        image = image.to(weight.dtype)
    call = subject.call(image, subject.shape or original, targets)
    if weight.device.type == "cpu":
        return call
    return map_tensors(call, lambda tensor, _: tensor.to(weight.device))
