"""A model to be counted, with its family's way of turning an image into its inputs."""

import ast
import importlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.overrides import TorchFunctionMode

from d2flops.errors import InputError, MissingDependencyError
from d2flops.runtime.call import Call
from d2flops.runtime.objects import map_tensors
from d2flops.sources.data.pictures import Dataset, Size
from d2flops.sources.data.targets import Targets
from d2flops.sources.models.weights import Weights


@dataclass
class ModelOptions:
    overrides: list[tuple[str, str]] = field(default_factory=list)
    weights: Path | None = None
    trust_checkpoint: bool = False
    #: Download the model's published weights.
    pretrained: bool = False
    #: False if only shapes will be used, so that weights need be neither fetched nor drawn.
    needs_values: bool = True
    #: The count will be at capacity unless trained weights turn up.
    random_means_capacity: bool = False
    #: Not even a checkpoint that a config names is read.
    structure_only: bool = False
    training: bool = False
    #: None leaves it to the config, and else to 0.
    seed: int | None = None
    #: Called with each yacs config before its file is merged in.
    config_hooks: list[Callable[[Any], Any]] = field(default_factory=list)

    def keywords(self) -> dict[str, Any]:
        return {key: _literal(text) for key, text in self.overrides}


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False", "null": "None"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def require(package: str, purpose: str, install: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise MissingDependencyError(
            f"{purpose} needs {package}, which is not installed. {install}"
        ) from error


class Subject:
    """A plain model: it takes one batch of RGB images, in [0, 1], at their own size."""

    pixel_type = torch.float32
    #: Whether it returns a loss when it is given targets.
    takes_targets = False

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.name = type(model).__name__
        self.weights = Weights()
        self.notes: list[str] = []
        self.seed = 0
        #: The device that its config asks for.
        self.device: str | None = None
        #: If set, the size that the model gets, in place of the family's resizing.
        self.shape: Size | None = None

    @property
    def channels(self) -> int:
        return 3

    def fix_shape(self, shape: Size) -> None:
        self.shape = shape

    def own_dataset(self, training: bool) -> Dataset | None:
        """The dataset that its config names."""
        return None

    def input_size(self, original: Size) -> Size:
        """The size of what `prepare` returns, without needing pixels."""
        return original

    def cost_key(self, original: Size) -> Hashable:
        """Images with equal keys cost the same at capacity."""
        return self.shape or self.input_size(original)

    def prepare(self, image: Image.Image) -> torch.Tensor:
        """(3, H, W). With a fixed shape, the image already has it."""
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255

    def call(self, image: torch.Tensor, original: Size, targets: Targets | None) -> Call:
        return Call(image[None])

    def trainable_batch(self, call: Call) -> Call:
        """Batch norm on a 1x1 map cannot train on one image, so add its mirror image."""
        if self.takes_targets:
            return call
        return map_tensors(call, lambda images, _: torch.cat([images, images.flip(-1)]))

    @contextmanager
    def at_capacity(self) -> Iterator[None]:
        yield


def no_published_weights(name: str) -> InputError:
    return InputError(f"{name} has no published weights for --pretrained. Use --weights PATH.")


class _SkipRandomInit(TorchFunctionMode):
    _DRAWS = frozenset({"normal_", "uniform_", "kaiming_normal_", "kaiming_uniform_"})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in self._DRAWS:
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, nn.Parameter) and tensor.ndim > 1:
                tensor.detach().fill_(1 / max(tensor.numel(), 1))
                return tensor
        return func(*args, **(kwargs or {}))


@contextmanager
def building(options: ModelOptions, loads_weights: bool = False) -> Iterator[None]:
    """Drawing random weights is most of the time spent building, and capacity mode needs none."""
    has_weights = loads_weights or options.weights or options.pretrained
    if options.needs_values and (has_weights or not options.random_means_capacity):
        yield
    else:
        with _SkipRandomInit():
            yield
