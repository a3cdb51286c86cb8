"""Dividing a plan's data into samples, and making the model's inputs for each."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from PIL import Image

from d2flops.data.dataset import Annotation, UnreadableImage
from d2flops.data.synthetic import scene_objects
from d2flops.data.targets import Targets
from d2flops.errors import Error, InputError, ModelError
from d2flops.guard.randomness import seed_everything
from d2flops.planning import dataset_dicts
from d2flops.planning.failures import explain
from d2flops.planning.plan import Plan
from d2flops.torch_utils.call import (
    Call,
    argument_names,
    as_call,
    first_float_weight,
    signature_text,
)
from d2flops.torch_utils.devices import kept_on
from d2flops.torch_utils.objects import map_tensors


class Sample(NamedTuple):
    """One set of the model's inputs: a batch of the dataset's images, or an item of a loader."""

    #: Counted from 0, in the order of the data.
    number: int
    #: Where its images are in the dataset. The inputs are made from them when they are needed.
    positions: Sequence[int] = ()
    #: A loader's inputs come ready.
    call: Call | None = None

    def name(self, plan: Plan) -> str:
        """What a message calls the sample."""
        if not self.positions:
            return f"sample {self.number}"
        first = plan.dataset.images[self.positions[0]].name
        return f"the batch of {first}" if plan.settings.batch_size > 1 else first


def samples_of(plan: Plan) -> Iterable[Sample]:
    """The plan's samples. They are a list, unless a loader makes them one by one."""
    if plan.dataset.loader is not None:
        return (Sample(number, call=call) for number, call in enumerate(loader_calls(plan)))
    positions = range(len(plan.dataset.images))[: plan.settings.num_inputs]
    size = plan.settings.batch_size
    return [Sample(start // size, positions[start : start + size]) for start in positions[::size]]


def loader_calls(plan: Plan) -> Iterator[Call]:
    """The inputs that the plan's loader makes, on the model's device."""
    assert plan.dataset.loader is not None
    if plan.has_own_inputs:
        yield from islice(plan.dataset.loader, plan.settings.num_inputs)
        return
    seed_everything(plan.seed)
    device, calls = plan.device, map(as_call, islice(plan.dataset.loader, plan.settings.num_inputs))
    while True:
        with kept_on(device):
            call = next(calls, None)
        if call is None:
            return
        yield _moved(call, device)


def inputs_for(
    plan: Plan, sample: Sample, is_empty: bool = False, may_mirror: bool = False
) -> tuple[Call | None, int]:
    """The model's inputs, or None if no image was readable, and the number of unreadable images.

    A short batch repeats its images. `is_empty` leaves out the images' objects. `may_mirror` adds a
    single image's mirror image where batch norm needs two.
    """
    size, calls = plan.settings.batch_size, {}

    def call_for(position: int) -> Call:
        seeds = plan.mapper_seeds or [plan.seed + position]  # whichever process runs it
        seed_everything(seeds[position % len(seeds)])
        image = _ImageInputs(plan, position, is_empty, may_mirror and size == 1)
        call = image.call_on(image.prepared()) if plan.mapper is None else image.mapped()
        return _moved(call, plan.device)

    for position in sample.positions:
        try:
            calls[position] = call_for(position)
        except UnreadableImage as error:
            raise_unless_skipped(error, plan)
    skipped = len(sample.positions) - len(calls)
    if not calls or size == 1:
        return next(iter(calls.values()), sample.call), skipped
    repeated = map(call_for, islice(cycle(calls), size - len(calls)))
    return plan.subject.batch([*calls.values(), *repeated]), skipped


def raise_unless_skipped(error: UnreadableImage, plan: Plan) -> None:
    if not plan.settings.skip_unreadable:
        raise InputError(f"{error} `skip_unreadable=True` leaves such images out.") from error


class _ImageInputs:
    """Makes the model's inputs for one image, as its family or as the project's mapper would."""

    def __init__(self, plan: Plan, position: int, is_empty: bool, may_mirror: bool) -> None:
        self._plan, self._subject, self._info = plan, plan.subject, plan.dataset.images[position]
        self._position, self._is_empty, self._may_mirror = position, is_empty, may_mirror
        self._shape, self._training = plan.settings.shape, plan.settings.training
        self._original = self._info.size()
        #: The size that the model, or the mapper, is told that the image has.
        self._size = self._shape or self._original

    def _objects(self) -> list[Annotation]:
        """The image's annotations. Where the data has none, training gets made-up ones."""
        if self._info.objects and not self._is_empty:
            return self._info.objects()
        makes_them_up = self._training and not self._is_empty
        return scene_objects(self._original, self._position) if makes_them_up else []

    def _pixels(self) -> Image.Image:
        pixels, shape = self._info.pixels(), self._shape
        return pixels.resize(shape[::-1], Image.Resampling.BILINEAR) if shape else pixels

    def prepared(self) -> torch.Tensor:
        """The image as the family would give it to the model. At capacity it has only a shape."""
        subject = self._subject
        if self._plan.mode == "measured":
            return subject.prepared(self._pixels(), resize=self._shape is None)
        size = self._shape or subject.input_size(self._original)
        return torch.zeros((), dtype=subject.pixel_type).expand(subject.channels, *size)

    def call_on(self, image: torch.Tensor) -> Call:
        """The model's inputs for a prepared image, with its ground truth in training."""
        subject, targets = self._subject, None
        if self._training and subject.takes_targets:
            size = (image.shape[-2], image.shape[-1])
            targets = Targets.scaled(self._objects(), self._original, size)
            targets.purpose = self._plan.purpose
        if image.dtype is torch.uint8 and subject.pixel_type.is_floating_point:
            image = image / 255  # from a mapper
        if image.is_floating_point():
            image = image.to(first_float_weight(subject.model).dtype)
        if self._plan.inputs:
            call = self._described(image, targets)
        else:
            call = as_call(subject.call(image, self._size, targets))
        return subject.trainable_batch(call) if self._may_mirror else call

    def _described(self, image: torch.Tensor, targets: Targets | None) -> Call:
        """The arguments that the plan's `inputs` describe, among those that the family gives."""
        subject, specs = self._subject, self._plan.inputs
        batches = [spec for spec in specs if spec.shape[0] != 1]
        if batches and self._plan.settings.batch_size > 1:
            raise InputError(
                f"`inputs=` has {batches[0]}, which is a batch already. To join samples into a "
                "larger one, make its first dimension 1."
            )
        float_type = first_float_weight(subject.model).dtype
        args = [spec.tensor(image, float_type) for spec in specs if not spec.name]
        kwargs = {spec.name: spec.tensor(image, float_type) for spec in specs if spec.name}
        first_name = argument_names(subject.model)[:1]  # given twice, it must be refused
        # A lone image goes the family's own way, which may be into a list or a dict.
        is_an_image = len(args) == 1 and args[0].ndim == 4 and len(args[0]) == 1
        if is_an_image and subject.needs_an_image and not kwargs.keys() & first_name:
            image = args.pop()[0]
        usual = as_call(subject.call(image, self._size, targets))
        try:
            return subject.with_inputs(usual, Call(*args, **kwargs))
        except TypeError as error:
            raise InputError(
                f"`inputs=` does not suit the model, which takes {signature_text(subject.model)}: "
                f"{error}."
            ) from error

    def mapped(self) -> Call:
        """The model's inputs as the project's own mapper makes them."""
        dataset_dict, name = self._dataset_dict(), self._info.name
        keys = ", ".join(dataset_dict)
        try:
            with kept_on(self._plan.device):
                mapped = self._run_mapper(dataset_dict)
        except Error:
            raise
        except Exception as error:
            advice = (
                f" Its dataset dict had {keys}. For other keys, register a dataset in `setup=`, or "
                "use `loader=`."
            )
            if isinstance(error, ImportError):
                advice = " Install what the project requires."
            raise ModelError(f"The mapper failed on {name}: {explain(error)}{advice}") from error
        if mapped is None:
            raise ModelError(f"The mapper returned None for {name}. Return the model's input.")
        return self._subject.call_mapped(mapped, self.call_on)

    def _run_mapper(self, dataset_dict: dict[str, Any]) -> Any:
        """A semantic or panoptic mapper may refuse objects, which its own datasets do not have."""
        mapper = self._plan.mapper
        assert mapper is not None
        if self._info.dataset_dict is not None or "sem_seg_file_name" not in dataset_dict:
            return mapper(dataset_dict)
        without_objects = {key: one for key, one in dataset_dict.items() if key != "annotations"}
        try:
            return mapper(dataset_dict)
        except (AssertionError, ValueError):
            with suppress(KeyError):  # it does take objects, so the first error is the one to show
                return mapper(without_objects)
            raise

    def _dataset_dict(self) -> dict[str, Any]:
        info, ranges = self._info, self._subject.label_ranges
        if info.dataset_dict is not None and self._shape is None:
            own = dataset_dicts.registered(info, self._file(), self._size)
            return own | {"annotations": []} if self._is_empty and "annotations" in own else own
        targets = Targets.scaled(self._objects(), self._original, self._size)
        image_id = self._position if info.identifier is None else info.identifier
        made = dataset_dicts.made_up(image_id, self._file(), targets, ranges)
        if self._training and ranges.pixel_classes:
            folder, name = self._plan.scratch_folder, str(self._position)
            return dataset_dicts.with_label_images(
                made, targets, ranges.pixel_classes, folder, name
            )
        return made

    def _file(self) -> str:
        """The path of a file that holds the image, which is written if there is none."""
        plan, info = self._plan, self._info
        if info.path is not None and self._shape is None:
            if plan.settings.skip_unreadable:
                info.pixels()  # so that damage is found here, and not by the mapper
            return info.path
        if info.draw is None and (plan.mode == "capacity" or not plan.dataset.has_pixels):
            return dataset_dicts.blank_file(plan.scratch_folder, self._size)
        # A training mapper may keep dataset dicts, to mix their images into later ones.
        name = str(self._position) if self._training else "latest"
        return dataset_dicts.saved_file(plan.scratch_folder, self._pixels(), name)


def _moved(call: Call, device: torch.device) -> Call:
    return call if device.type == "cpu" else map_tensors(call, lambda tensor, _: tensor.to(device))
