"""How a result was obtained: from which model, weights and data, and in which mode.

These are the facts alone. `render/method.py` words them for a report.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from d2flops.results.notes import Note

Mode = Literal["measured", "capacity"]


class LoadedKeys(NamedTuple):
    """How much of a model a checkpoint filled."""

    matched: int
    total: int
    #: The names of the parameters that stay random, and of the buffers that it lacks.
    missing_parameters: Sequence[str]
    missing_buffers: Sequence[str]


@dataclass(frozen=True)
class Weights:
    """Where a model's weights came from. The default is random initialisation."""

    #: What was loaded, such as a checkpoint's path. None means that the weights are random.
    description: str | None = None
    #: Everything that training sets was loaded, so the model's filters see meaningful scores.
    trained: bool = False
    #: The user's own code built the model, and may have loaded weights itself.
    from_user_code: bool = False
    notes: tuple[Note | str, ...] = ()
    keys: LoadedKeys | None = None
    #: For random weights: why the checkpoint that the model's config names was not loaded.
    why_random: str = ""


class DataKind(str, Enum):
    """Where a dataset comes from."""

    PATH = "path"
    #: A name in a library's catalog, or a key of a config.
    REGISTERED = "registered"
    LOADER = "loader"
    SCENES = "scenes"
    ONE_SCENE = "one_scene"


class Fallback(Enum):
    """Why the built-in scenes took the place of a dataset."""

    NO_DATA_GIVEN = auto()
    DATASET_NOT_HERE = auto()


@dataclass(frozen=True)
class DataSource:
    """A dataset, as a report states it."""

    kind: DataKind
    #: The path as the user wrote it, or the name.
    name: str
    #: For a file that lists splits: the split that was read, and the paths that it names.
    split: str = ""
    split_paths: Sequence[str] = ()
    sizes_only: bool = False
    fallback: Fallback | None = None


class PromptSource(Enum):
    """Who chose the texts of a prompt."""

    USER = auto()
    MODEL = auto()
    DATA = auto()
    DEFAULT = auto()


class Prompt(NamedTuple):
    """The classes that an open-vocabulary model is told to find."""

    texts: tuple[str, ...]
    source: PromptSource


class ModeReason(Enum):
    """Why a count is measured or at capacity."""

    ASKED = auto()
    TOOL_DEFAULT = auto()
    TRAINED_AND_REAL = auto()
    NO_IMAGES = auto()
    NO_WEIGHTS = auto()
    #: The user's own code built the model, so it may be trained after all.
    NO_WEIGHTS_LOADED = auto()


class ModeChoice(NamedTuple):
    """The mode of a count, and why."""

    mode: Mode
    reason: ModeReason
    #: The mode was chosen for several models together.
    is_shared: bool = False


@dataclass(frozen=True)
class MethodCodes:
    """What captions and comparisons need to know of a method. JSON stores it beside the text."""

    data_kind: str = ""
    #: The dataset's name, without the folders of a path.
    data_name: str = ""
    #: Equal for the same data at the same shape, however its path was written.
    data_id: str = ""
    #: Equal for the same texts, whoever chose them.
    prompt_id: str = ""
    #: "random", "loaded", or "unknown" where the user's own code built the model.
    weights_kind: str = ""
    #: "unrealistic" if value-dependent work was timed with random weights or made-up images.
    latency_kind: str = ""


def digest(*parts: object) -> str:
    """A short id for these values. It keeps a machine's absolute paths out of saved reports."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


@dataclass
class Method:
    """The method of a result. A field is empty where the caller brought the model and inputs."""

    model: str = ""
    label: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    setup: Sequence[str] = ()
    #: The library's defaults that the user's code changed, as the family words them.
    changed_defaults: Sequence[str] = ()
    stubs: Sequence[str] = ()
    mapper: str = ""
    #: The model's arguments, as the user described them or as the model showed them.
    inputs: Sequence[str] = ()
    inputs_are_guessed: bool = False
    #: The part that the user chose for each module.
    part_of: Mapping[str, str] = field(default_factory=dict)
    data: DataSource | None = None
    shape: tuple[int, int] | None = None
    #: A string is the family's description of a prompt that is not text, such as a point.
    prompt: Prompt | str | None = None
    #: The family's description of its resizing, where that is a guess.
    resizing: str = ""
    weights: Weights | None = None
    device: str = ""
    seed: int = 0
    mode: ModeChoice | None = None
    #: Set if memory was tracked on a CPU, whose kernels differ from a GPU's: the precision used.
    cpu_memory_precision: str | None = None
    codes: MethodCodes = MethodCodes()


@dataclass
class SavedMethod:
    """The method of a saved report, which is shown in the words that it was saved with."""

    #: The JSON's "method", with whichever codes it had.
    saved: dict[str, str]
    codes: MethodCodes
