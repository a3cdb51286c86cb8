"""Every setting, declared once: `Model` has one model's own, and `Settings` has the shared ones.

The command line's flag, the key of a table file, the help and the check of the value all come from
the declaration. To add a setting, declare it here, and add its keyword to the functions in `api.py`
that take it. This file imports no torch.
"""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from d2flops import setting_types as types
from d2flops.errors import InputError
from d2flops.gpus.cards import refuse_precision
from d2flops.results.method import Mode

if TYPE_CHECKING:
    import torch
    from torch import nn

Precision = Literal["fp32", "fp16", "bf16"]
PathName = str | os.PathLike[str]
Code = str | Callable[..., Any]
#: The modules of each part.
Parts = Mapping[str, str | Sequence[str]]
LARGEST_BATCH = 1024
#: The settings that have no effect on a model whose `loader` makes its inputs.
REPLACED_BY_A_LOADER = ("data", "images", "shape", "skip_unreadable")

#: The settings of a model that each say how its inputs are made.
INPUT_MAKERS = ("inputs", "mapper", "loader")

# Groups of commands. "tool" is tools/analyze_model.py.
_REPORTING = ("analyze", "compare", "table")
_COUNTING = (*_REPORTING, "tool")
_EVERY = (*_COUNTING, "fit", "unused")


class Setting(NamedTuple):
    """The declaration of one setting."""

    default: Any
    type: types.SettingType
    #: What `help` calls the flag's value, such as "N".
    metavar: str
    help: str
    #: The commands that take it. Any other refuses it.
    commands: Collection[str] = _EVERY
    #: The defaults of the commands that have another.
    defaults: Mapping[str, Any] = {}
    #: The flag without its dashes, and the key in a table file, where they are not its name.
    flag: str = ""
    key: str = ""


def setting(default: Any, *args: Any, **kwargs: Any) -> Any:
    """Declare a field of `Model` or `Settings`. The arguments are those of `Setting`."""
    metadata = {"setting": Setting(default, *args, **kwargs)}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def declared(*classes: type, command: str | None = None) -> dict[str, Setting]:
    """The settings of these classes by name: all of them, or those that `command` takes."""
    every = {f.name: f.metadata["setting"] for cls in classes for f in fields(cls) if f.metadata}
    return {name: one for name, one in every.items() if command in (None, *one.commands)}


def _check(owner: Any) -> None:
    """Check each setting, and put it in its usual form. None is allowed where it is a default."""
    for name, one in declared(type(owner)).items():
        value = getattr(owner, name)
        if value is not None or None not in (one.default, *one.defaults.values()):
            object.__setattr__(owner, name, one.type.check(name, value))


@dataclass
class Model:
    """A model with the settings that belong to it alone. Nothing is built until it is counted.

    `source` is a config file, a zoo name, a name such as "timm:resnet18" or "file.py:function", or
    an `nn.Module`. `label` is its name in reports. The other keywords are the flags for a model,
    which docs/command-line.md describes.
    """

    source: "PathName | nn.Module"
    _: KW_ONLY
    label: str | None = None
    weights: PathName | None = setting(
        None, types.PATH_FOR_EACH, "PATH", "a .pth, .pkl or .safetensors checkpoint for each model"
    )
    pretrained: bool = setting(False, types.SWITCH, "", "download the model's published weights")
    trust_checkpoint: bool = setting(
        False, types.SWITCH, "", "load the checkpoint with pickle, which can run code"
    )
    overrides: Mapping[str, Any] = setting(
        {}, types.OVERRIDES, "KEY=VALUE", "a config key or builder argument", flag="set", key="set"
    )
    setup: Sequence[Code] = setting(
        (), types.CODES, "MODULE:FUNCTION", "registers a project's datasets, classes and keys"
    )
    stubs: Sequence[str] = setting(
        (), types.MODULES, "MODULE", "replace an unbuilt extension with an empty stub", flag="stub"
    )
    inputs: Sequence[str] = setting(
        (),
        types.INPUTS,
        "[NAME=]SHAPE[:DTYPE]",
        "an argument of the model, such as 1x4xHxW or 1x77:int64; H and W are the image's size",
        flag="input",
    )
    mapper: Code | None = setting(
        None, types.CODE, "MODULE:CALLABLE", "turns a dataset dict into the model's input"
    )
    loader: Code | None = setting(
        None, types.CODE, "MODULE:CALLABLE", "returns ready inputs, in the place of a dataset"
    )

    def __post_init__(self) -> None:
        if isinstance(self.source, os.PathLike):
            self.source = os.fspath(self.source)
        _check(self)
        if len(makers := [name for name in INPUT_MAKERS if name in self.given]) > 1:
            raise InputError(
                f"`{makers[0]}=` and `{makers[1]}=` both make the inputs. Use one of them."
            )
        if self.weights is not None and self.pretrained:
            raise InputError("`weights=` and `pretrained=True` both name weights. Use one of them.")

    @property
    def name(self) -> str:
        """The source as text. A module goes by the name of its class."""
        return self.source if isinstance(self.source, str) else type(self.source).__name__

    @property
    def given(self) -> list[str]:
        """The names of the settings that are in use."""
        return [name for name in declared(Model) if getattr(self, name)]


@dataclass(frozen=True)
class Settings:
    """The settings that all the models of one command share."""

    data: PathName | None = setting(
        None,
        types.DATASET,
        "SOURCE",
        "a COCO or LVIS JSON, a YOLO data.yaml, Pascal VOC, a list of images, an image, a folder "
        "or a registered dataset; by default the config's if it is here, or else built-in scenes",
    )
    images: PathName | None = setting(
        None, types.PATH, "FOLDER", "where the images of a JSON, of VOC or of a list are"
    )
    shape: tuple[int, int] | None = setting(
        None, types.SHAPE, "HxW", "give the model this height and width, without its own resizing"
    )
    num_inputs: int | None = setting(
        100,
        types.whole_number(1, word_for_none="all"),
        "N|all",
        "how many images to take, from the first by id; in Python, None takes all",
        defaults={"fit": None, "unused": 8},
    )
    skip_unreadable: bool = setting(
        False, types.SWITCH, "", "leave out missing or damaged images, and say how many"
    )
    prompt: Sequence[str] | None = setting(
        None,
        types.TEXTS,
        "TEXT",
        "a class for an open-vocabulary model to find; by default its own, or else the data's",
    )
    mode: Mode | None = setting(
        None,
        types.one_of(*get_args(Mode)),
        "measured|capacity",
        "run the model for real, or count the most that its shapes allow; if it is left open, "
        "a model with trained weights and real images is measured",
        _COUNTING,
        defaults={"tool": "measured"},
    )
    training: bool = setting(False, types.SWITCH, "", "count the backward pass too", _COUNTING)
    sequence: bool = setting(
        False,
        types.SWITCH,
        "",
        "the samples are frames in order, and the model keeps its state between them",
        _REPORTING,
    )
    batch_size: int = setting(
        1,
        types.whole_number(1, LARGEST_BATCH),
        "N",
        "the images in one sample, padded as the model's library pads them; unless it is set, "
        "that is 1, and `fit` finds the most that fit",
    )
    precision: Precision = setting(
        "fp32",
        types.one_of(*get_args(Precision)),
        "fp32|fp16|bf16",
        "half precision means autocast; unless it is set, that is fp32, or for `fit` the config's",
        (*_COUNTING, "fit"),
    )
    parts: Parts | None = setting(
        None, types.PARTS, "NAME=MODULE[,MODULE]", "put modules in a part", _COUNTING, flag="part"
    )
    estimate: bool = setting(
        True,
        types.SWITCH,
        "",
        "estimate the whole dataset's mean too, in measured mode",
        _COUNTING,
        flag="no-estimate",
    )
    memory: bool = setting(
        False, types.SWITCH, "", "also find the peak of live tensor bytes", _REPORTING
    )
    latency: bool = setting(
        False, types.SWITCH, "", "also time the real model and each of its modules", _REPORTING
    )
    gpu: str | None = setting(
        None,
        types.GPU,
        "NAME",
        "also estimate the time on this GPU, such as rtx4090; `fit` takes its memory too",
        (*_REPORTING, "fit"),
    )
    gpu_memory: int | None = setting(
        None, types.BYTES, "SIZE", "the memory of one GPU, such as 16GiB", ["fit"]
    )
    ddp: bool = setting(False, types.SWITCH, "", "count DDP's gradient buckets", ["fit"])
    optimizer: str | None = setting(
        None,
        types.OPTIMIZER,
        "sgd|adam",
        "keeps one tensor for each parameter, or two; by default the model's own, or else adam",
        ["fit"],
    )
    device: "str | torch.device | None" = setting(
        None, types.DEVICE, "DEVICE", "by default the CPU at capacity, and else a GPU if any"
    )
    seed: int | None = setting(None, types.whole_number(0), "N", "by default the config's, or 0")
    workers: int | None = setting(
        None,
        types.whole_number(1),
        "N",
        "the most processes that share the images on a CPU; by default on the command line, and "
        "for None, as many as speed up capacity mode",
        (*_COUNTING, "unused"),
    )
    #: The names of the settings that the user gave, as opposed to defaults.
    given: tuple[str, ...] = ()

    @classmethod
    def for_command(cls, command: str, given: Mapping[str, Any]) -> "Settings":
        """The command's defaults, with the settings among `given` in their place."""
        every = declared(cls)
        values = {n: one.defaults[command] for n, one in every.items() if command in one.defaults}
        own = {name: value for name, value in given.items() if name in every}
        return cls(**values | own, given=tuple(own))

    def __post_init__(self) -> None:
        _check(self)
        if self.gpu is not None:
            refuse_precision(self.gpu, self.precision)


def as_model(model: Any) -> Model:
    return model if isinstance(model, Model) else Model(model)


def name_of(code: Code) -> str:
    """A function or class as the user would type it: "module:name"."""
    if isinstance(code, str):
        return code
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}:{named.__qualname__}"
