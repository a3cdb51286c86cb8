"""A model to be counted, with all that its family knows about it."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import final

import numpy as np
import torch
from PIL import Image
from torch import nn

from d2flops.anatomy import Anatomy
from d2flops.data.pictures import Dataset, Size
from d2flops.data.targets import Targets
from d2flops.errors import InputError
from d2flops.families.checkpoint_loading import load_checkpoint
from d2flops.families.checkpoints import Checkpoint, Weights
from d2flops.families.layouts import anatomy_by_names
from d2flops.recording.entries import Entry
from d2flops.results.cost_data import ReportData
from d2flops.runtime.call import Call
from d2flops.runtime.objects import map_tensors


class Subject:
    """By default, a model that takes one batch of RGB images, in [0, 1], at their own size.

    A family overrides what differs. The constructor must leave the model as it is.
    """

    #: The type of the tensor that `prepare` returns.
    pixel_type = torch.float32
    #: Whether the model returns a loss when `call` gives it targets.
    takes_targets = False
    weights = Weights()
    #: Remarks for the report, on how the model was built or is fed.
    notes: Sequence[str] = ()
    #: How images are resized, for the report, if that is a guess.
    assumed_resizing = ""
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

    def prepare(self, image: Image.Image, resize: bool) -> torch.Tensor:
        """An RGB image as a (C, H, W) tensor. Unless `resize` is true, it must keep its size."""
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255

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

    def trainable_batch(self, call: Call) -> Call:
        """Batch norm on a 1x1 map cannot train on one image, so add its mirror image."""
        if self.takes_targets:
            return call
        return map_tensors(call, lambda images, _: torch.cat([images, images.flip(-1)]))

    def own_dataset(self, training: bool) -> Dataset | None:
        """The dataset that its config names."""
        return None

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

    def size_entries(self, original: Size) -> tuple[Entry, ...]:
        """The entries of a run that may differ among sizes with one cost key."""
        return ()

    @property
    def capacity_is_a_bound(self) -> bool:
        """The family vouches that no values make this model cost more, so no trials are run."""
        return False

    def load(self, checkpoint: Checkpoint) -> None:
        """Load a checkpoint into the model, and note how well it fitted."""
        self.weights = load_checkpoint(self.model, checkpoint)
