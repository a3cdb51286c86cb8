"""The plain data behind a diagnosis of unused parameters."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from d2flops.errors import InputError


class Reason(str, enum.Enum):
    """Why a parameter does not train. Each member equals its string."""

    FROZEN = "frozen"
    NOT_CALLED = "not_called"
    DETACHED = "detached"
    ZERO_GRADIENT = "zero_gradient"
    SOMETIMES_UNUSED = "sometimes_unused"

    def __str__(self) -> str:
        return self.value


@dataclass
class Finding:
    """Parameters with one cause, or with no parameters a step that failed."""

    #: None for a failed step, and for parameters that train, yet make DDP fail.
    reason: Reason | None
    #: The largest modules that hold only such parameters, or else the parameters themselves.
    modules: list[str]
    parameters: list[str]
    cause: str
    advice: str
    breaks_ddp: bool
    #: The batches, counted from 0, on which they got no gradient.
    batches: list[int]
    #: Where the path to the loss was cut.
    source: str | None


@dataclass
class DiagnosisData:
    """All that a diagnosis says."""

    num_batches: int
    #: Every parameter, in `named_parameters` order.
    names: list[str]
    #: The parameters as DDP numbers them.
    ddp_order: list[str]
    findings: list[Finding]
    method: dict[str, str]
    notes: list[str]
    #: DDP's indices that the user asked about.
    indices: dict[int, str]

    @property
    def reasons(self) -> dict[str, Reason]:
        """By parameter name, in the model's order."""
        found = {name: f.reason for f in self.findings for name in f.parameters if f.reason}
        return {name: found[name] for name in self.names if name in found}

    @property
    def breaks_ddp(self) -> list[str]:
        """The parameters on which DDP fails, in its order."""
        failing = {name for f in self.findings if f.breaks_ddp for name in f.parameters}
        return [name for name in self.ddp_order if name in failing]


def names_at(ddp_order: list[str], indices: Iterable[int]) -> dict[int, str]:
    names = {}
    for index in indices:
        if not 0 <= index < len(ddp_order):
            raise InputError(
                f"There is no parameter {index}: DDP numbers this model's trainable parameters "
                f"0 to {len(ddp_order) - 1}. Use the config and frozen layers of the failed run."
            )
        names[index] = ddp_order[index]
    return names
