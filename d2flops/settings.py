"""What the user asks for: the models, and how to run them. Importing this loads no torch."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, get_args

from d2flops.errors import InputError

if TYPE_CHECKING:
    import torch
    from torch import nn

Mode = Literal["measured", "capacity"]
Precision = Literal["fp32", "fp16", "bf16"]
PathName = str | os.PathLike[str]
#: A function or class of the user's, or its name as "module:function".
Code = str | Callable[..., Any]
#: Each part's modules.
Parts = Mapping[str, str | Sequence[str]]

LARGEST_BATCH = 1024
_BYTES_IN = {"mib": 2**20, "gib": 2**30, "tib": 2**40, "mb": 10**6, "gb": 10**9, "tb": 10**12}


@dataclass
class Model:
    """A model, with what belongs to it alone. Nothing is built until it is counted.

    `source` is a config file, a zoo name, a name such as "timm:resnet18" or "file.py:function",
    or an `nn.Module`.
    """

    source: "PathName | nn.Module"
    _: KW_ONLY
    #: Its name in reports.
    label: str | None = None
    #: A checkpoint file.
    weights: PathName | None = None
    #: Download its published weights.
    pretrained: bool = False
    #: Load the checkpoint with pickle, which can run code.
    trust_checkpoint: bool = False
    #: Config keys or builder arguments, with their values.
    overrides: Mapping[str, Any] = field(default_factory=dict)
    #: Functions, or "module:function" names, that register a project's datasets, classes and keys.
    setup: Sequence[Code] = ()
    #: Modules to replace with empty stand-ins, such as extensions that are not built.
    stubs: Sequence[str] = ()
    #: The project's own way from one image's record to the model's input.
    mapper: Code | None = None
    #: Returns ready inputs, in the place of `data`.
    loader: Code | None = None

    def __post_init__(self) -> None:
        if isinstance(self.source, os.PathLike):
            self.source = os.fspath(self.source)
        if isinstance(self.setup, str) or callable(self.setup):
            self.setup = [self.setup]
        if isinstance(self.stubs, str):
            self.stubs = [self.stubs]
        for name in self.stubs:
            if not (isinstance(name, str) and all(map(str.isidentifier, name.split(".")))):
                raise InputError(f"`stubs=` has {name!r}. Name a module as `import` does: adet._C")
        for name, code in {"mapper": self.mapper, "loader": self.loader}.items():
            if not (code is None or isinstance(code, str) or callable(code)):
                raise InputError(f'`{name}=` takes a function, a class or a name, "module:name".')
        if self.mapper is not None and self.loader is not None:
            raise InputError("`mapper=` and `loader=` both make the inputs. Use one of them.")
        if not isinstance(self.overrides, Mapping):
            raise InputError('`overrides=` takes a dict, such as {"MODEL.MASK_ON": False}.')
        if not isinstance(self.weights, str | os.PathLike | None):
            raise InputError("`weights=` takes the path of a checkpoint file.")
        if self.weights is not None and self.pretrained:
            raise InputError("`weights=` and `pretrained=True` both name weights. Use one of them.")

    @property
    def name(self) -> str:
        """The source as text: a module goes by its class."""
        return self.source if isinstance(self.source, str) else type(self.source).__name__

    def changes(self) -> list[str]:
        """The names of the settings in use that change the model itself."""
        return [name for name in ("overrides", "weights", "pretrained") if getattr(self, name)]


def name_of(code: Code) -> str:
    """As the user would type it."""
    if isinstance(code, str):
        return code
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}:{named.__qualname__}"


def as_model(model: Any) -> Model:
    return model if isinstance(model, Model) else Model(model)


@dataclass(frozen=True)
class Settings:
    """What all the models of one run share. `d2flops.count` describes each field."""

    data: PathName | None = None
    images: PathName | None = None
    shape: tuple[int, int] | None = None
    num_inputs: int | None = 100
    skip_unreadable: bool = False
    mode: Mode | None = None
    training: bool = False
    estimate: bool = True
    device: "str | torch.device | None" = None
    seed: int | None = None
    workers: int | None = 1
    parts: Parts | None = None
    #: A tuple, once checked.
    prompt: str | Sequence[str] | None = None
    batch_size: int = 1
    precision: Precision = "fp32"
    memory: bool = False
    latency: bool = False

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> "Settings":
        """From a function's arguments or a command's flags, which have the same names."""
        return cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})

    def __post_init__(self) -> None:
        if not isinstance(self.data, str | os.PathLike | None):
            raise InputError(
                f"`data=` takes a path or a dataset's name, not a {type(self.data).__name__}. "
                "A size goes in `shape=`, and inputs of your own in d2flops.analyze_dataset."
            )
        for name in ("training", "estimate", "skip_unreadable", "memory", "latency"):
            check_switch(name, getattr(self, name))
        if not _is_whole(self.batch_size, least=1) or self.batch_size > LARGEST_BATCH:
            raise InputError(f"`batch_size=` is {self.batch_size!r}. Use 1 to {LARGEST_BATCH:,}.")
        object.__setattr__(self, "batch_size", int(self.batch_size))
        if self.precision not in get_args(Precision):
            raise InputError(f"`precision=` is {self.precision!r}. Use fp32, fp16 or bf16.")
        if self.mode is not None:
            check_mode(self.mode)
        check_num_inputs(self.num_inputs)
        if self.seed is not None:
            if not _is_whole(self.seed, least=0):
                raise InputError(f"`seed=` is {self.seed!r}. Use a whole number, 0 or more.")
            object.__setattr__(self, "seed", int(self.seed))
        if not (self.workers is None or _is_whole(self.workers, least=1)):
            raise InputError(f"`workers=` is {self.workers!r}. Use 1 or more, or None to choose.")
        if self.shape is not None:
            sides = self.shape if isinstance(self.shape, tuple | list) else ()
            if len(sides) != 2 or not all(_is_whole(side, least=1) for side in sides):
                raise InputError(
                    f"`shape=` is {self.shape!r}. Use (height, width), such as (800, 1216)."
                )
            object.__setattr__(self, "shape", tuple(map(int, sides)))
        if self.prompt is not None:
            object.__setattr__(self, "prompt", _texts(self.prompt))


@dataclass(frozen=True)
class FitSettings:
    """What `d2flops.fit` asks beyond `Settings`. None leaves a choice to the model's recipe."""

    gpu_memory: str | int
    batch_size: int | None
    ddp: bool
    optimizer: str | None
    precision: Precision | None

    def __post_init__(self) -> None:
        _bytes(self.gpu_memory)
        check_switch("ddp", self.ddp)
        if self.batch_size is not None:
            object.__setattr__(self, "batch_size", Settings(batch_size=self.batch_size).batch_size)
        if self.precision is not None:
            Settings(precision=self.precision)
        if self.optimizer not in (None, "sgd", "adam"):
            raise InputError(
                f"`optimizer=` is {self.optimizer!r}. Use sgd for one that keeps a tensor for each "
                "parameter, or adam for one that keeps two."
            )

    @property
    def gpu_bytes(self) -> int:
        """`gpu_memory` as a number."""
        return _bytes(self.gpu_memory)


def _bytes(size: Any) -> int:
    """Text needs a unit. So small a number can only be one of gigabytes, and is refused."""
    if _is_whole(size, least=_BYTES_IN["mb"]):
        return int(size)
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([a-z]+)", str(size).strip().lower())
    if not found or found[2] not in _BYTES_IN or not float(found[1]):
        raise InputError(
            f"`gpu_memory=` is {size!r}. Use a size in GiB, MiB, GB or MB, as in 16GiB."
        )
    return int(float(found[1]) * _BYTES_IN[found[2]])


def shape_from_text(text: str) -> tuple[int, int]:
    sides = [side.strip() for side in re.split(r"[xX×]", text)]
    if len(sides) != 2 or not all(re.fullmatch(r"0*[1-9][0-9]{0,17}", side) for side in sides):
        raise InputError(f"{text!r} must be HEIGHTxWIDTH, such as 800x1216")
    return int(sides[0]), int(sides[1])


def _texts(prompt: Any) -> tuple[str, ...]:
    texts = tuple(prompt) if isinstance(prompt, list | tuple) else (prompt,)
    if not all(isinstance(text, str) for text in texts):
        raise InputError('`prompt=` takes a text or a list of texts, such as ["cat", "dog"].')
    if not texts or not all(text.strip() for text in texts):
        raise InputError("`prompt=` is empty or has an empty text. Name what to find, such as cat.")
    return texts


def _is_whole(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def check_switch(name: str, value: Any) -> None:
    if value not in (True, False):
        raise InputError(f"`{name}=` is {value!r}. Use True or False.")


def check_mode(mode: Any) -> None:
    if mode not in ("measured", "capacity"):
        raise InputError(f"Unknown mode {mode!r}. Use 'measured' or 'capacity'.")


def check_num_inputs(count: Any) -> None:
    if count is not None and (not hasattr(count, "__index__") or count < 1):
        raise InputError(f"`num_inputs=` is {count!r}. Use 1 or more, or None for every sample.")
