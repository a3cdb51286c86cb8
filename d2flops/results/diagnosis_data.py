"""The plain data behind a diagnosis of unused parameters."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from d2flops.errors import InputError
from d2flops.results.method import Method
from d2flops.results.notes import Note


class Reason(str, enum.Enum):
    """Why a parameter does not train. Each member equals its string."""

    FROZEN = "frozen"
    NOT_CALLED = "not_called"
    DETACHED = "detached"
    ZERO_GRADIENT = "zero_gradient"
    SOMETIMES_UNUSED = "sometimes_unused"

    def __str__(self) -> str:
        return self.value


class Cause(enum.Enum):
    """What a finding observed. It is finer than a `Reason`, and decides the advice."""

    FROZEN = enum.auto()
    NEVER_CALLED = enum.auto()
    IGNORED_BY_ITS_MODULE = enum.auto()
    CUT_OFF = enum.auto()
    SOMETIMES_SKIPPED = enum.auto()
    SOMETIMES_CUT_OFF = enum.auto()
    #: Its gradient arrives twice in a step, through a reentrant checkpoint.
    READY_TWICE = enum.auto()
    ZERO_GRADIENT = enum.auto()
    #: The model raised on a batch with no ground truth.
    FAILED_STEP = enum.auto()


class CutKind(enum.Enum):
    """How a tensor lost its gradient."""

    FUNCTION = enum.auto()
    COMPARISON = enum.auto()
    NO_GRAD = enum.auto()
    #: A reentrant checkpoint, none of whose inputs requires a gradient.
    CHECKPOINT = enum.auto()


class Cut(NamedTuple):
    """A source line where a tensor lost its gradient on the way to the loss."""

    line: str
    kind: CutKind
    #: The function's name, or the line where `no_grad` was entered, if that is known.
    detail: str = ""
    #: The value left torch, so there is no telling whether it reached the loss.
    to_python: bool = False


class Failure(NamedTuple):
    """The exception that a model raised on an image."""

    image: str
    message: str
    line: str | None


class Finding(NamedTuple):
    """The parameters that share one cause, or a step that failed."""

    cause: Cause
    #: None for a failed step, and for parameters that train but make DDP fail.
    reason: Reason | None = None
    breaks_ddp: bool = True
    #: The batches, counted from 0, on which the parameters got no gradient.
    batches: tuple[int, ...] = ()
    cut: Cut | None = None
    failure: Failure | None = None
    parameters: tuple[str, ...] = ()
    #: The largest modules that hold only such parameters, or else the parameters themselves.
    modules: tuple[str, ...] = ()


@dataclass
class DiagnosisData:
    """Everything that a diagnosis says."""

    num_batches: int
    #: Every parameter, in `named_parameters` order.
    names: list[str]
    #: The parameters as DDP numbers them.
    ddp_order: list[str]
    findings: list[Finding]
    method: Method = field(default_factory=Method)
    notes: list[Note] = field(default_factory=list)
    #: The parameter at each of DDP's indices that the user asked about.
    indices: dict[int, str] = field(default_factory=dict)

    @property
    def reasons(self) -> dict[str, Reason]:
        """Why each parameter does not train, in the model's order. Healthy ones are absent."""
        found = {name: f.reason for f in self.findings for name in f.parameters if f.reason}
        return {name: found[name] for name in self.names if name in found}

    @property
    def breaks_ddp(self) -> list[str]:
        """The parameters on which DDP fails, in its order."""
        failing = {name for f in self.findings if f.breaks_ddp for name in f.parameters}
        return [name for name in self.ddp_order if name in failing]


def names_at(ddp_order: list[str], indices: Iterable[int]) -> dict[int, str]:
    """The parameters that DDP's error message gives by these indices."""
    names = {}
    for index in indices:
        if not 0 <= index < len(ddp_order):
            raise InputError(
                f"There is no parameter {index}: DDP numbers this model's trainable parameters "
                f"0 to {len(ddp_order) - 1}. Use the config and frozen layers of the failed run."
            )
        names[index] = ddp_order[index]
    return names
