"""From each parameter's record over many batches to causes, grouped by module."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from d2flops.anatomy import ancestors
from d2flops.passes.unused.probe import Outcome
from d2flops.results.diagnosis_data import Cause, Cut, Finding, Reason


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


def _finding(history: History | None, num_batches: int) -> Finding | None:
    """What is wrong with a parameter, if anything. A frozen one has no history."""
    if history is None:
        return Finding(Cause.FROZEN, Reason.FROZEN, breaks_ddp=False)
    missed = tuple(history.missed)
    if missed and len(missed) < num_batches:
        cause = Cause.SOMETIMES_CUT_OFF if history.took_part else Cause.SOMETIMES_SKIPPED
        return Finding(cause, Reason.SOMETIMES_UNUSED, batches=missed, cut=history.cut)
    if missed and history.took_part:
        return Finding(Cause.CUT_OFF, Reason.DETACHED, batches=missed, cut=history.cut)
    if missed:
        cause = Cause.IGNORED_BY_ITS_MODULE if history.module_ran else Cause.NEVER_CALLED
        return Finding(cause, Reason.NOT_CALLED, batches=missed)
    reason = None if history.ever_nonzero else Reason.ZERO_GRADIENT
    if history.arrived_twice:
        return Finding(Cause.READY_TWICE, reason)
    return Finding(Cause.ZERO_GRADIENT, reason, breaks_ddp=False) if reason else None


def findings(
    names: list[str], histories: dict[str, History], batches: int, ddp_order: list[str]
) -> list[Finding]:
    """`histories` has the trainable ones among `names`. What breaks DDP comes first."""
    groups: defaultdict[Finding, list[str]] = defaultdict(list)
    watched = set(ddp_order)
    for name in names:
        if (finding := _finding(histories.get(name), batches)) is not None:
            groups[finding._replace(breaks_ddp=finding.breaks_ddp and name in watched)].append(name)
    held = Counter(module for name in names for module in ancestors(name))
    found = [
        finding._replace(parameters=tuple(members), modules=_largest_modules(members, held))
        for finding, members in groups.items()
    ]
    return sorted(found, key=lambda f: (not f.breaks_ddp, f.reason is Reason.FROZEN))


def _largest_modules(members: list[str], held: Counter[str]) -> tuple[str, ...]:
    """The outermost modules with no parameters but `members`. `held` has each one's number."""
    affected = Counter(module for name in members for module in ancestors(name))
    tops = (
        next(top for top in reversed(ancestors(name)) if top and affected[top] == held[top])
        for name in members
    )
    return tuple(dict.fromkeys(tops))
