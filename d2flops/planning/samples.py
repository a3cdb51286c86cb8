"""A model's inputs for the planned data."""

from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

import torch
from PIL import Image

from d2flops.data.dataset import Annotation, ImageInfo, UnreadableImage
from d2flops.data.synthetic import scene_objects
from d2flops.data.targets import Targets
from d2flops.errors import Error, InputError, ModelError
from d2flops.guard.randomness import seed_everything
from d2flops.planning.dataset_dicts import made_record, registered_record
from d2flops.planning.failures import explain
from d2flops.planning.plan import Plan
from d2flops.torch_utils.call import Call, as_call, first_float_weight
from d2flops.torch_utils.devices import kept_on
from d2flops.torch_utils.objects import map_tensors


def sample_for(
    plan: Plan, info: ImageInfo, index: int, is_empty: bool = False, may_pair: bool = False
) -> Call:
    """Also seeds what follows by `index`, so that it does not matter which process runs it.

    `is_empty` leaves the picture's objects out. Where it has no annotations, training gets
    made-up ones. `may_pair` adds its mirror image where batch norm needs two.
    """
    seed_everything(plan.seed + index)
    sample = _Sample(plan, info, index, is_empty, may_pair)
    call = sample.call_on(sample.prepared()) if plan.mapper is None else sample.mapped()
    return _moved(call, _device(plan))


def batches_of(plan: Plan) -> list[range]:
    """The positions of each sample's pictures. The last may be short."""
    positions = range(len(plan.dataset.images))[: plan.settings.num_inputs]
    size = plan.settings.batch_size
    return [positions[start : start + size] for start in range(0, len(positions), size)]


def batch_for(plan: Plan, positions: range) -> tuple[Call | None, int]:
    """One sample, and how many of its pictures were unreadable. A short one repeats its images."""
    calls, images = {}, plan.dataset.images
    for position in positions:
        try:
            calls[position] = sample_for(plan, images[position], position)
        except UnreadableImage as error:
            raise_unless_skipped(error, plan)
    skipped, filled = len(positions) - len(calls), list(calls.values())
    if not calls or plan.settings.batch_size == 1:
        return next(iter(filled), None), skipped
    repeated = islice(cycle(calls), plan.settings.batch_size - len(calls))
    filled += [sample_for(plan, images[position], position) for position in repeated]
    return plan.subject.batch(filled), skipped


class _Sample:
    """One picture on its way to the model."""

    def __init__(
        self, plan: Plan, info: ImageInfo, index: int, is_empty: bool, may_pair: bool
    ) -> None:
        self._plan, self._subject, self._picture = plan, plan.subject, info
        self._index, self._is_empty, self._may_pair = index, is_empty, may_pair
        self._shape, self._training = plan.settings.shape, plan.settings.training
        self._original = info.size()
        #: What the model, or the mapper, is told that the image's size is.
        self._size = self._shape or self._original

    def _objects(self) -> list[Annotation]:
        if self._picture.objects and not self._is_empty:
            return self._picture.objects()
        makes_them_up = self._training and not self._is_empty
        return scene_objects(self._original, self._index) if makes_them_up else []

    def _pixels(self) -> Image.Image:
        pixels = self._picture.pixels()
        if self._shape is None:
            return pixels
        return pixels.resize(self._shape[::-1], Image.Resampling.BILINEAR)

    def prepared(self) -> torch.Tensor:
        """The image as the model's family would give it."""
        subject = self._subject
        if self._plan.mode == "measured":
            return subject.prepared(self._pixels(), resize=self._shape is None)
        size = self._shape or subject.input_size(self._original)
        return torch.zeros((), dtype=subject.pixel_type).expand(subject.channels, *size)

    def call_on(self, image: torch.Tensor) -> Call:
        subject, targets = self._subject, None
        if self._training and subject.takes_targets:
            size = (image.shape[-2], image.shape[-1])
            targets = Targets.scaled(self._objects(), self._original, size)
            targets.purpose = self._plan.purpose
        if image.dtype is torch.uint8 and subject.pixel_type.is_floating_point:
            image = image / 255  # from a mapper
        if image.is_floating_point():
            image = image.to(first_float_weight(subject.model).dtype)
        call = as_call(subject.call(image, self._size, targets))
        return subject.trainable_batch(call) if self._may_pair else call

    def mapped(self) -> Call:
        """The inputs as the project's own mapper makes them."""
        assert self._plan.mapper is not None
        record, name = self._record(), self._picture.name
        keys = ", ".join(record)
        try:
            with kept_on(_device(self._plan)):
                mapped = self._plan.mapper(record)
        except Error:
            raise
        except Exception as error:
            advice = (
                f" Its record had {keys}. For other keys, register a dataset in `setup=`, or use "
                "`loader=`."
            )
            if isinstance(error, ImportError):
                advice = " Install what the project requires."
            raise ModelError(f"The mapper failed on {name}: {explain(error)}{advice}") from error
        if mapped is None:
            raise ModelError(f"The mapper returned None for {name}. Return the model's input.")
        return self._subject.call_mapped(mapped, self.call_on)

    def _record(self) -> dict[str, Any]:
        info, ranges = self._picture, self._subject.label_ranges
        if info.record is not None and self._shape is None:
            record = registered_record(info, self._file(), self._size)
            is_emptied = self._is_empty and "annotations" in record
            return record | {"annotations": []} if is_emptied else record
        targets = Targets.scaled(self._objects(), self._original, self._size)
        identifier = self._index if info.identifier is None else info.identifier
        record = made_record(identifier, self._file(), targets, ranges)
        if self._training and ranges.pixel_classes:
            labels = Image.fromarray(targets.label_map(ranges.pixel_classes).byte().numpy())
            record["sem_seg_file_name"] = self._plan.files.saved(labels, f"{self._index}-labels")
        return record

    def _file(self) -> str:
        plan, info = self._plan, self._picture
        if info.path is not None and self._shape is None:
            if plan.settings.skip_unreadable:
                info.pixels()  # so that damage is found here, and not by the mapper
            return info.path
        if info.draw is None and (plan.mode == "capacity" or not plan.dataset.has_pixels):
            return plan.files.blank(self._size)
        # A training mapper may keep records, to mix their images into later ones.
        return plan.files.saved(self._pixels(), str(self._index) if self._training else "latest")


def _device(plan: Plan) -> torch.device:
    return first_float_weight(plan.subject.model).device


def _moved(call: Call, device: torch.device) -> Call:
    return call if device.type == "cpu" else map_tensors(call, lambda tensor, _: tensor.to(device))


def loader_samples(plan: Plan, limit: int | None) -> Iterator[Call]:
    """The batches of the project's own data loader."""
    assert plan.dataset.loader is not None
    seed_everything(plan.seed)
    device, calls = _device(plan), map(as_call, islice(plan.dataset.loader, limit))
    while True:
        with kept_on(device):
            call = next(calls, None)
        if call is None:
            return
        yield _moved(call, device)


def raise_unless_skipped(error: UnreadableImage, plan: Plan) -> None:
    if not plan.settings.skip_unreadable:
        raise InputError(f"{error} `skip_unreadable=True` leaves such images out.") from error
