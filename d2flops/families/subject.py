"""`Subject`: a model to be counted, with all that its family knows about it.

A family subclasses `Subject` and overrides the hooks whose defaults do not suit its models. The
hooks come in groups, one class each, and most families need only the first, `InputHooks`.
`original` is always an image's (height, width) before any resizing.
"""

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
from d2flops.torch_utils.call import Call, argument_names, as_call, merged
from d2flops.torch_utils.objects import map_tensors

_IMAGE_ARGUMENT = re.compile(r"x|input|im(g|age)s?|pixel_values")


def unit_tensor(image: Image.Image) -> torch.Tensor:
    """The image as a (C, H, W) tensor of floats in [0, 1]."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255


class ProjectConfig(NamedTuple):
    """The config that a project's own mapper or loader is built from."""

    cfg: Any = None
    test_dataset: str | None = None
    #: Builds the object at a key, for a config that holds its own mappers and loaders.
    instantiate: Callable[[str], Any] | None = None


class LabelRanges(NamedTuple):
    """How many of each a model predicts, to keep a mapper's labels in range. 0: none or unknown."""

    classes: int = 0
    keypoints: int = 0
    pixel_classes: int = 0


class InputHooks:
    """What the model's parts are, and how an image becomes its arguments."""

    #: The dtype of the tensor that `prepare` returns.
    pixel_type = torch.float32
    #: The model gets the image even where the user's `inputs=` name only its other arguments.
    needs_an_image = True
    #: What `inputs=` is unless the user gives it, for a model that states its arguments' shapes.
    own_inputs: Sequence[str] = ()

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        #: What is called: the model, or the DDP or `torch.compile` wrapper that the user gave.
        self.runnable = model

    @cached_property
    def anatomy(self) -> Anatomy:
        """The model's parts and box heads. By default, guessed from the names of its modules."""
        return anatomy_by_names(self.model)

    @property
    def channels(self) -> int:
        """The number of channels of the tensor that `prepare` returns."""
        return 3

    def prepare(self, image: Image.Image, resize: bool) -> torch.Tensor:
        """An RGB image as a (C, H, W) tensor. Unless `resize` is true, it must keep its size."""
        return unit_tensor(image)

    @final
    def prepared(self, image: Image.Image, resize: bool) -> torch.Tensor:
        """Call `prepare`, and check what it returns."""
        tensor = self.prepare(image, resize)
        if not isinstance(tensor, torch.Tensor) or tensor.ndim != 3:
            raise InputError(f"{type(self).__name__}.prepare must return a (C, H, W) tensor.")
        return tensor

    def input_size(self, original: Size) -> Size:
        """The size that `prepare` resizes an image to. Override it to work that out faster."""
        height, width = self.prepared(Image.new("RGB", original[::-1]), resize=True).shape[1:]
        return height, width

    def call(self, image: torch.Tensor, original: Size, targets: Targets | None) -> Call:
        """The model's arguments for a prepared image. `targets` is None unless it takes them."""
        return Call(image[None])

    def with_inputs(self, call: Call, given: Call) -> Call:
        """What `call` returned, with the user's `inputs=` added. A TypeError refuses them."""
        return merged(call if self.needs_an_image else Call(), given, self.model)

    def batch(self, calls: Sequence[Call]) -> Call:
        """The model's arguments for several images, from what `call` returned for each."""
        return joined_calls(calls)


class TrainingHooks:
    """What it takes to run a training step."""

    #: In training, `call` gets the ground truth as `targets`, and the model returns its loss.
    takes_targets = False
    label_ranges = LabelRanges()

    def trainable_batch(self, call: Call) -> Call:
        """Add one image's mirror image to its call: batch norm cannot train on a single 1x1 map."""
        if self.takes_targets:
            return call
        return map_tensors(call, lambda images, _: torch.cat([images, images.flip(-1)]))

    def changes_targets_after(self, error: BaseException) -> bool:
        """If the model's error shows that it wants another form of ground truth, give it that."""
        return False

    def recipe(self) -> Recipe:
        """How the model is trained, as far as that is known. `d2flops.fit` starts from it."""
        return Recipe()


class PromptHooks:
    """For an open-vocabulary model, which is told what to find."""

    #: The model is told its classes in words.
    takes_prompt = False
    #: A vocabulary that the model already has. It is used unless the user gives a prompt.
    own_prompt: Sequence[str] = ()
    #: One text for each class, set before `adjust` is called or any input is made: the user's,
    #: `own_prompt`, or the data's category names. Empty where the user brings ready inputs.
    prompt: Sequence[str] = ()
    #: For the report: a description of a prompt that is not text, such as a point.
    fixed_prompt = ""

    def set_prompt(self, texts: Sequence[str]) -> None:
        """Store `prompt`. Extend it to refuse one that the model cannot take, or to add `notes`."""
        self.prompt = texts


class ConfigHooks:
    """For a model that comes with a config, or with its project's own data pipeline."""

    model: nn.Module
    #: The seed and the device that the config asks for.
    seed: int | None = None
    device: str | None = None

    def own_dataset(self, training: bool, as_images: bool) -> Dataset | None:
        """The dataset that the config names. Unless `as_images`, it may wrap a data loader."""
        return None

    def project_config(self) -> ProjectConfig:
        """What the user's `mapper=` or `loader=` is built from."""
        return ProjectConfig()

    def call_mapped(self, mapped: Any, call_on: Callable[[torch.Tensor], Call]) -> Call:
        """The model's arguments for `mapped`, which the user's mapper returned for one image.

        `call_on` makes the arguments for a prepared image, with the dataset's ground truth.
        """
        names = argument_names(self.model)
        if isinstance(mapped, torch.Tensor) and mapped.ndim == 3:
            return call_on(mapped)
        if not isinstance(mapped, Mapping):
            return as_call(mapped)
        if mapped.keys() <= set(names):
            if any(getattr(value, "ndim", 0) > 3 for value in mapped.values()):  # already a batch
                return Call(**mapped)
            return Call(**map_tensors(dict(mapped), lambda tensor, _: tensor[None]))
        if "image" in mapped and names and _IMAGE_ARGUMENT.fullmatch(names[0]):
            return call_on(mapped["image"])
        return Call([mapped])


class ReportHooks:
    """Text for the report. It is shown as it is, and no code reads it."""

    #: Notes on how the model was built or is fed.
    notes: Sequence[str] = ()
    #: How images are resized, if that is a guess.
    assumed_resizing = ""
    #: The library's own defaults that the user's code has changed.
    changed_defaults: Sequence[str] = ()

    def resizing_notes(self) -> list[str]:
        """Notes that apply only if the images were resized by `prepare`."""
        return []

    def notes_on(self, data: ReportData) -> list[str]:
        """Notes that depend on the report's figures."""
        return []


class RunHooks:
    """Getting the model ready to run, and shortcuts that spare runs in capacity mode.

    A wrong shortcut gives a wrong count, so take one only for code that you know: see `stock.py`.
    """

    model: nn.Module
    runnable: nn.Module
    #: Where the model's weights came from. Set it if `Family.build` loads some.
    weights = Weights()

    def load(self, checkpoint: Checkpoint) -> None:
        """Load a checkpoint into the model, and record in `weights` how many keys matched."""
        self.weights = load_checkpoint(self.model, checkpoint)

    def move_to(self, device: torch.device) -> None:
        """Move a model that its family built to the device where it will run."""
        self.runnable.to(device)

    def adjust(self, mode: str, shape: Size | None) -> None:
        """Change the model's attributes for one pass. They are restored afterwards.

        `mode` is "measured" or "capacity". The model must not resize a `shape` that the user fixed.
        """

    def own_call(self, call: Call) -> Call:
        """The arguments for `model`, if the caller wrote theirs for an object that wraps it."""
        return call

    def cost_key(self, original: Size) -> Hashable:
        """A value that is equal only for image sizes that cost the same, so one run serves all."""
        return original

    def size_events(self, original: Size) -> tuple[Event, ...]:
        """The events of a run at this size that may differ among sizes with one `cost_key`."""
        return self.size_entries(original)

    def size_entries(self, original: Size) -> tuple[Event, ...]:
        """The released name of `size_events`, which a plug-in may override in its place."""
        return ()

    @property
    def capacity_is_a_bound(self) -> bool:
        """True if no values can cost more than capacity mode counts. That is then not checked."""
        return False


class Subject(InputHooks, TrainingHooks, PromptHooks, ConfigHooks, ReportHooks, RunHooks):
    """By default, a model that takes one batch of RGB images, in [0, 1], at their own size.

    This is the class to subclass. The constructor must leave the model as it is.
    """
