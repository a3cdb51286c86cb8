"""What detectron2's two kinds of config have in common."""

import io
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from d2flops.data.pictures import Dataset
from d2flops.errors import UnknownNameError, suggestion
from d2flops.files import read_text

SUFFIXES = (".yaml", ".yml", ".py")


class Config(Protocol):
    """A loaded config, with the user's overrides applied."""

    #: The key that names the checkpoint, and its value.
    weights_key: str
    weights: str
    seed: int | None
    device: str | None
    image_format: str
    #: How many proposals a model without a proposal generator expects.
    proposals: int

    def build_model(self, device: str) -> nn.Module: ...
    def augmentations(self) -> list[Any]: ...
    def dataset(self, training: bool) -> Dataset | None: ...


def opened(path: Path) -> io.StringIO:
    stream = io.StringIO(read_text(path))
    stream.name = str(path)  # for YAML's messages
    return stream


def unknown_key(key: str, known: Any) -> UnknownNameError:
    return UnknownNameError(
        f"The config has no key {key}.{suggestion(key, known) or ' Check its spelling.'}"
    )
