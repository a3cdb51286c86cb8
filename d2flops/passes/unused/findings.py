"""From each parameter's record over many batches to causes, grouped by module."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from d2flops.anatomy import ancestors
from d2flops.passes.unused.cuts import Cut
from d2flops.passes.unused.probe import Outcome
from d2flops.results.diagnosis_data import Finding, Reason

_OR_FREEZE = "or freeze it with requires_grad_(False)."


@dataclass
class History:
    """One trainable parameter over all batches so far."""

    missed: list[int] = field(default_factory=list)
    arrived_twice: bool = False
    ever_nonzero: bool = False
    took_part: bool = False
    module_ran: bool = False
    cut: Cut | None = None

    def add(self, batch: int, outcome: Outcome) -> None:
        if not outcome.arrivals:
            self.missed.append(batch)
        self.arrived_twice |= outcome.arrivals > 1
        self.ever_nonzero |= outcome.is_nonzero
        self.took_part |= outcome.took_part
        self.module_ran |= outcome.module_ran
        self.cut = self.cut or outcome.cut


class _Cause(NamedTuple):
    """The fields of a `Finding` that its parameters have in common."""

    reason: Reason | None
    cause: str
    advice: str
    breaks_ddp: bool = True
    batches: tuple[int, ...] = ()
    source: str | None = None


def _cut_off(history: History) -> str:
    cut = history.cut
    if cut is None:
        return "its output was dropped before the loss"
    if cut.to_python:
        return f"its output reaches no loss; it leaves autograd {cut.how} at {cut.line}"
    return f"it is cut off from the loss {cut.how} at {cut.line}"


def _cause(history: History | None, batches: int) -> _Cause | None:
    if history is None:
        return _Cause(Reason.FROZEN, "requires_grad is False", "Nothing, if that is meant.", False)
    missed = tuple(history.missed)
    source = str(history.cut.line) if history.cut else None
    if missed and len(missed) < batches:
        shown = ", ".join(map(str, missed[:20])) + (", ..." if len(missed) > 20 else "")
        cause = f"no gradient on batch{'es' * (len(missed) > 1)} {shown}"
        cause += f": {_cut_off(history)}" if history.took_part else ", where it did not run"
        advice = (
            "Keep it in the graph on every batch (run it on the empty input, or add "
            "0 * its parameters' sum to the loss), or set find_unused_parameters=True in DDP."
        )
        return _Cause(Reason.SOMETIMES_UNUSED, cause, advice, True, missed, source)
    if missed and history.took_part:
        advice = f"Connect it to the loss, {_OR_FREEZE}"
        return _Cause(
            Reason.DETACHED, f"it ran, but {_cut_off(history)}", advice, True, missed, source
        )
    if missed:
        cause = "its module ran without using it" if history.module_ran else "it was never called"
        return _Cause(Reason.NOT_CALLED, cause, f"Call it, delete it, {_OR_FREEZE}", True, missed)
    twice = (
        "it is shared with a reentrant checkpoint, so its gradient arrives twice in a step",
        "Pass use_reentrant=False to checkpoint.",
    )
    if history.arrived_twice:
        return _Cause(None if history.ever_nonzero else Reason.ZERO_GRADIENT, *twice)
    if not history.ever_nonzero:
        advice = (
            "Harmless to DDP, but it is not learning. Look for a zero loss weight or a dead "
            "activation. Behind a layer that starts at zero, this passes after the first step."
        )
        return _Cause(Reason.ZERO_GRADIENT, "its gradient was always all zeros", advice, False)
    return None


def findings(
    names: list[str], histories: dict[str, History], batches: int, ddp_order: list[str]
) -> list[Finding]:
    """`histories` has the trainable ones among `names`. What breaks DDP comes first."""
    groups: defaultdict[_Cause, list[str]] = defaultdict(list)
    watched = set(ddp_order)
    for name in names:
        if (cause := _cause(histories.get(name), batches)) is not None:
            groups[cause._replace(breaks_ddp=cause.breaks_ddp and name in watched)].append(name)
    held = Counter(module for name in names for module in ancestors(name))
    found = [
        Finding(
            **{**cause._asdict(), "batches": list(cause.batches)},
            modules=_largest_modules(members, held),
            parameters=members,
        )
        for cause, members in groups.items()
    ]
    return sorted(found, key=lambda f: (not f.breaks_ddp, f.reason is Reason.FROZEN))


def _largest_modules(members: list[str], held: Counter[str]) -> list[str]:
    affected = Counter(module for name in members for module in ancestors(name))
    tops = (
        next(at for at in reversed(ancestors(name)) if at and affected[at] == held[at])
        for name in members
    )
    return list(dict.fromkeys(tops))
