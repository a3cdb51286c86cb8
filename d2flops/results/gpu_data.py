"""The plain data behind the time on a GPU. See docs/json.md. Figures are means for one sample."""

from dataclasses import dataclass, field
from typing import Literal

#: What a card's range rests on: timings like this run, timings of other runs, or none.
Basis = Literal["timings", "other_timings", "data_sheet"]
Bound = Literal["arithmetic", "memory", "launches"]
ChangeKind = Literal["half_precision", "fusion", "no_launches", "no_waits", "half_the_work"]


@dataclass
class Sync:
    """A line at which the host waits for the GPU."""

    line: str
    count: int | float
    code: str = ""


@dataclass
class ModuleTime:
    """One module with its descendants, or under a name such as "head.(own)" without them."""

    ms: float
    kernels: int | float
    bytes_moved: int | float
    waits: int | float
    #: The cause of most of its time. "launches" includes waits.
    bound: Bound


@dataclass
class Change:
    """A change to the model, and the time that it would save at best."""

    kind: ChangeKind
    saved_ms: float
    #: The module or the line that it concerns, if any.
    place: str = ""


@dataclass
class GpuTime:
    """What a sample launches on a GPU, which is exact, and how long that takes, which is not."""

    gpu: str
    #: The product's name, such as "RTX 4090".
    name: str
    ms: float
    low_ms: float
    high_ms: float
    kernels: int | float
    bytes_moved: int | float
    #: The most frequent first.
    syncs: list[Sync]
    basis: Basis
    #: How many samples were listed.
    samples: int
    #: By name, for those that launch or wait. The module "" is the whole model.
    modules: dict[str, ModuleTime] = field(default_factory=dict)
    #: The three that would save most.
    changes: list[Change] = field(default_factory=list)

    @property
    def waits(self) -> int | float:
        """How often the host waits, at all the lines together."""
        return sum(sync.count for sync in self.syncs)
