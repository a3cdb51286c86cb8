"""Turning what each parameter saw over many batches into findings, one for each cause."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from d2flops.anatomy import ancestors
from d2flops.passes.unused.probe import Outcome
from d2flops.results.diagnosis_data import Cause, Cut, Finding, Reason
from d2flops.torch_utils import private
from d2flops.torch_utils.wrappers import unwrapped, wrappers_of


@dataclass
class History:
    """What one trainable parameter saw over some samples. `Outcome` describes the fields."""

    #: The numbers of the samples on which it got no gradient, each with the cut to blame, if any.
    missed: dict[int, Cut | None] = field(default_factory=dict)
    arrived_twice: bool = False
    ever_nonzero: bool = False
    took_part: bool = False
    module_ran: bool = False

    @classmethod
    def of(cls, number: int, seen: Outcome) -> "History":
        missed = {} if seen.arrivals else {number: seen.cut}
        return cls(missed, seen.arrivals > 1, seen.is_nonzero, seen.took_part, seen.module_ran)

    def merge(self, other: "History") -> None:
        self.missed |= other.missed
        self.arrived_twice |= other.arrived_twice
        self.ever_nonzero |= other.ever_nonzero
        self.took_part |= other.took_part
        self.module_ran |= other.module_ran


def ddp_order(model: nn.Module) -> list[str]:
    """The parameters that DDP synchronises, as its error messages number them."""
    ddp = next((m for m in wrappers_of(model) if isinstance(m, DistributedDataParallel)), None)
    inner = unwrapped(model) if ddp is None else ddp.module
    ignored = private.ignored_by_ddp(inner) if ddp is None else ddp.parameters_to_ignore
    first_names = {id(weight): name for name, weight in model.named_parameters()}
    # DDP puts a dot even before a top-level parameter's name, so it does not ignore "scale".
    synchronised = (
        first_names[id(weight)]
        for owner, module in inner.named_modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.requires_grad and f"{owner}.{name}" not in ignored
    )
    return list(dict.fromkeys(synchronised))


def _finding(history: History | None, batch_of: dict[int, int]) -> Finding | None:
    """What is wrong with a parameter, if anything. A frozen one has no history."""
    if history is None:
        return Finding(Cause.FROZEN, Reason.FROZEN, breaks_ddp=False)
    missed = tuple(batch_of[number] for number in sorted(history.missed))
    cut = next(filter(None, map(history.missed.get, sorted(history.missed))), None)
    if missed and len(missed) < len(batch_of):
        cause = Cause.SOMETIMES_CUT_OFF if history.took_part else Cause.SOMETIMES_SKIPPED
        return Finding(cause, Reason.SOMETIMES_UNUSED, batches=missed, cut=cut)
    if missed and history.took_part:
        return Finding(Cause.CUT_OFF, Reason.DETACHED, batches=missed, cut=cut)
    if missed:
        cause = Cause.IGNORED_BY_ITS_MODULE if history.module_ran else Cause.NEVER_CALLED
        return Finding(cause, Reason.NOT_CALLED, batches=missed)
    reason = None if history.ever_nonzero else Reason.ZERO_GRADIENT
    if history.arrived_twice:
        return Finding(Cause.READY_TWICE, reason)
    return Finding(Cause.ZERO_GRADIENT, reason, breaks_ddp=False) if reason else None


def findings(
    names: list[str], histories: dict[str, History], samples: list[int], order: list[str]
) -> list[Finding]:
    """The findings on the parameters `names`, with those that break DDP first.

    `histories` has the trainable ones, and `order` those that DDP waits for. `samples` are the
    numbers of those that ran, which the findings number again from 0.
    """
    groups: defaultdict[Finding, list[str]] = defaultdict(list)
    batch_of = {number: batch for batch, number in enumerate(samples)}
    watched = set(order)
    for name in names:
        if (finding := _finding(histories.get(name), batch_of)) is not None:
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
