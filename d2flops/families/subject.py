"""A model to be counted, with all that its family knows about it."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, final

import numpy as np
import torch
from PIL import Image
from torch import nn

from d2flops.anatomy import Anatomy
from d2flops.data.dataset import Dataset, Size
from d2flops.data.targets import Targets
from d2flops.errors import InputError
from d2flops.families.batching import joined_calls
from d2flops.families.checkpoints.loading import load_checkpoint
from d2flops.families.checkpoints.reading import Checkpoint
from d2flops.families.layouts import anatomy_by_names
from d2flops.families.recipes import Recipe
from d2flops.recording.events import Event
from d2flops.results.cost_data import ReportData
from d2flops.results.method import Weights
from d2flops.torch_utils.call import Call, argument_names, as_call
from d2flops.torch_utils.objects import map_tensors

_NAMES_A_TENSOR = re.compile(r"x|input|im(g|age)s?|pixel_values")


def unit_tensor(image: Image.Image) -> torch.Tensor:
    """(C, H, W), in [0, 1]."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255


class ProjectConfig(NamedTuple):
    """What a project's mapper or loader is built from."""

    cfg: Any = None
    test_dataset: str | None = None
    #: Builds the object at a key, for a config that holds its own mappers and loaders.
    instantiate: Callable[[str], Any] | None = None


class LabelRanges(NamedTuple):
    """How many of each a model has, for ground truth to be fitted to. 0 is none, or not known."""

    classes: int = 0
    keypoints: int = 0
    pixel_classes: int = 0


class Subject:
    """By default, a model that takes one batch of RGB images, in [0, 1], at their own size.

    A family overrides what differs. The constructor must leave the model as it is.
    """

    #: The type of the tensor that `prepare` returns.
    pixel_type = torch.float32
    #: Whether the model returns a loss when `call` gives it targets.
    takes_targets = False
    #: Whether the model is told in words what to find.
    takes_prompt = False
    #: A vocabulary that the model already has. It is used unless the user gives a prompt.
    own_prompt: Sequence[str] = ()
    #: One text for each class, set before `adjust` is called or any input is made: the user's,
    #: `own_prompt`, or the data's category names. Empty where the user brings ready inputs.
    prompt: Sequence[str] = ()
    #: For the report: what a model is given that is prompted by something other than text.
    fixed_prompt = ""
    weights = Weights()
    #: Remarks for the report, on how the model was built or is fed.
    notes: Sequence[str] = ()
    #: How images are resized, for the report, if that is a guess.
    assumed_resizing = ""
    #: The library's own defaults that the user's code has changed, as text for the report.
    changed_defaults: Sequence[str] = ()
    label_ranges = LabelRanges()
    #: The seed and the device that its config asks for.
    seed: int | None = None
    device: str | None = None

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        #: What is called: the model, or the DDP or `torch.compile` wrapper that the user gave.
        self.runnable = model

    @cached_property
    def anatomy(self) -> Anatomy:
        """Its parts, its box heads and its inputs. By default, going by the usual names."""
        return anatomy_by_names(self.model)

    # ---- from an image to the model's inputs

    @property
    def channels(self) -> int:
        """Those of the tensor that `prepare` returns."""
        return 3

    def set_prompt(self, texts: Sequence[str]) -> None:
        """Extend it to refuse a prompt that the model cannot take, or to add `notes` on it."""
        self.prompt = texts

    def prepare(self, image: Image.Image, resize: bool) -> torch.Tensor:
        """An RGB image as a (C, H, W) tensor. Unless `resize` is true, it must keep its size."""
        return unit_tensor(image)

    @final
    def prepared(self, image: Image.Image, resize: bool) -> torch.Tensor:
        """What `prepare` returns, checked."""
        tensor = self.prepare(image, resize)
        if not isinstance(tensor, torch.Tensor) or tensor.ndim != 3:
            raise InputError(f"{type(self).__name__}.prepare must return a (C, H, W) tensor.")
        return tensor

    def input_size(self, original: Size) -> Size:
        """The size that `prepare` resizes an image to. Override it to work that out faster."""
        height, width = self.prepared(Image.new("RGB", original[::-1]), resize=True).shape[1:]
        return height, width

    def resizing_notes(self) -> list[str]:
        """Remarks for a report whose images were resized by `prepare`."""
        return []

    def call(self, image: torch.Tensor, original: Size, targets: Targets | None) -> Call:
        """The model's arguments for a prepared image. `targets` are given for training."""
        return Call(image[None])

    def batch(self, calls: Sequence[Call]) -> Call:
        """The arguments for several images, from those for each."""
        return joined_calls(calls)

    def own_call(self, call: Call) -> Call:
        """The arguments for `model`, if the caller wrote theirs for an object that wraps it."""
        return call

    def trainable_batch(self, call: Call) -> Call:
        """Batch norm on a 1x1 map cannot train on one image, so add its mirror image."""
        if self.takes_targets:
            return call
        return map_tensors(call, lambda images, _: torch.cat([images, images.flip(-1)]))

    # ---- a project's own data

    def own_dataset(self, training: bool, as_images: bool) -> Dataset | None:
        """The dataset that its config names. Unless `as_images`, that may be a loader."""
        return None

    def project_config(self) -> ProjectConfig:
        return ProjectConfig()

    def call_mapped(self, mapped: Any, call_on: Callable[[torch.Tensor], Call]) -> Call:
        """The model's arguments for what a mapper made of one image.

        `call_on` gives them for a prepared image, with our own targets.
        """
        names = argument_names(self.model)
        if isinstance(mapped, torch.Tensor) and mapped.ndim == 3:
            return call_on(mapped)
        if not isinstance(mapped, Mapping):
            return as_call(mapped)
        if mapped.keys() <= set(names):
            is_batched = any(getattr(value, "ndim", 0) > 3 for value in mapped.values())
            return Call(
                **(mapped if is_batched else map_tensors(dict(mapped), lambda t, _: t[None]))
            )
        if "image" in mapped and names and _NAMES_A_TENSOR.fullmatch(names[0]):
            return call_on(mapped["image"])
        return Call([mapped])

    def recipe(self) -> Recipe:
        """How it is trained, as far as that is known."""
        return Recipe()

    # ---- running it

    def move_to(self, device: torch.device) -> None:
        """Called once the mode is settled, on a model that its family built."""
        self.runnable.to(device)

    def adjust(self, mode: str, shape: Size | None) -> None:
        """Change the model's attributes for one count. They are restored afterwards.

        `shape` is the size that the user fixed, which the model must not resize.
        """

    def notes_on(self, data: ReportData) -> list[str]:
        """Remarks for the report that depend on its figures."""
        return []

    def cost_key(self, original: Size) -> Hashable:
        """Equal for two sizes only if the family vouches that they cost the same at capacity."""
        return original

    def size_events(self, original: Size) -> tuple[Event, ...]:
        """The entries of a run that may differ among sizes with one cost key."""
        return ()

    @property
    def capacity_is_a_bound(self) -> bool:
        """The family vouches that no values make this model cost more, so no trials are run."""
        return False

    def load(self, checkpoint: Checkpoint) -> None:
        """Load a checkpoint into the model, and note how well it fitted."""
        self.weights = load_checkpoint(self.model, checkpoint)
