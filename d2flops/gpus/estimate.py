"""From the launches of some samples to a `GpuTime`: totals, modules, a range and what to change."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import get_args

import numpy as np

from d2flops.anatomy import OWN_WORK, ancestors, children_of, own_work_of
from d2flops.gpus.cards import Calibration, Card, Conditions, known_cards
from d2flops.gpus.kernels import Kernel, Launches, Wait
from d2flops.gpus.kinds import Kind
from d2flops.gpus.timeline import HOST_CONSTANTS, Work, times_of
from d2flops.results.gpu_data import Basis, Bound, Change, ChangeKind, GpuTime, ModuleTime, Sync

_MOST_CHANGES = 3
_LEAST_SAVING = 0.01
# The hosts that were timed are servers. A fast desktop may need only this share of their time.
_FASTEST_HOST = 0.5
# A module with this share of the time is only a wrapper of the parts that matter.
_NEARLY_ALL = 0.9


def gpu_time(gpu: str, runs: Sequence[Launches], conditions: Conditions) -> GpuTime:
    """`conditions` are those of these runs, whose batch size is `least_batch_size`."""
    card, any_card = known_cards().cards[gpu], known_cards().any_card
    constants, basis = (card.calibration or any_card).constants, _basis(card, conditions)
    steps, work = [step for run in runs for step in run.steps], Work.of(runs)

    def ms(work: Work, host_factor: float = 1) -> float:
        host = {name: constants[name] * host_factor for name in HOST_CONSTANTS}
        return float(times_of(work, card, constants | host).sum()) / len(runs)

    modules = _modules(steps, times_of(work, card, constants), len(runs))
    whole, is_timed = modules[""], basis == "timings"
    low, high = (card.calibration if card.calibration and is_timed else any_card).range
    waits = Counter((step.line, step.code) for step in steps if type(step) is Wait)
    syncs = [Sync(line, _mean(n, len(runs)), code) for (line, code), n in waits.most_common()]
    candidates = _changed_work(work, steps, modules, syncs, conditions.is_half)
    changes = [Change(kind, whole.ms - ms(other), place) for kind, place, other in candidates]
    changes.append(Change("no_launches", whole.ms - ms(work, host_factor=0)))
    changes.sort(key=lambda change: -change.saved_ms)
    return GpuTime(
        gpu=gpu,
        name=card.name,
        ms=whole.ms,
        low_ms=low * ms(work, 1 if is_timed else _FASTEST_HOST),
        high_ms=high * whole.ms,
        kernels=whole.kernels,
        bytes_moved=whole.bytes_moved,
        syncs=syncs,
        basis=basis,
        samples=len(runs),
        modules=modules,
        changes=[c for c in changes[:_MOST_CHANGES] if c.saved_ms > _LEAST_SAVING * whole.ms],
    )


def _basis(card: Card, run: Conditions) -> Basis:
    if card.calibration is None:
        return "data_sheet"
    return "timings" if _covers(card.calibration, run) else "other_timings"


def _covers(calibration: Calibration, run: Conditions) -> bool:
    """Whether it was fitted to runs like this one. Only a small batch shows the host's speed."""
    return any(
        (timed.is_half, timed.training) == (run.is_half, run.training)
        and timed.least_batch_size <= run.least_batch_size
        for timed in calibration.conditions
    )


def _mean(total: int, samples: int) -> int | float:
    return total / samples if total % samples else total // samples


def _modules(steps: list[Kernel | Wait], times: np.ndarray, samples: int) -> dict[str, ModuleTime]:
    """Add each step to its module and to those above that. `times` has a row for each bound."""
    own: defaultdict[str, list[int]] = defaultdict(list)
    for position, step in enumerate(steps):
        own[step.module].append(position)
    positions: dict[str, list[int]] = {"": []}
    for module, some in own.items():
        for name in ancestors(module):
            positions.setdefault(name, []).extend(some)
    for parent in filter(own.__contains__, children_of(list(positions))):
        positions[own_work_of(parent)] = own[parent]
    moved, modules = [step.bytes_moved if type(step) is Kernel else 0 for step in steps], {}
    for name, some in positions.items():
        by_bound, kernels = times[:, some].sum(axis=1), sum(moved[n] > 0 for n in some)
        modules[name] = ModuleTime(
            ms=float(by_bound.sum()) / samples,
            kernels=_mean(kernels, samples),
            bytes_moved=_mean(sum(moved[n] for n in some), samples),
            waits=_mean(len(some) - kernels, samples),
            bound=get_args(Bound)[by_bound.argmax()],
        )
    return modules


def _changed_work(
    work: Work,
    steps: list[Kernel | Wait],
    modules: dict[str, ModuleTime],
    syncs: list[Sync],
    is_half: bool,
) -> Iterator[tuple[ChangeKind, str, Work]]:
    """For each change that could be made: its kind, its place, and the work that would be left."""
    if not is_half:
        yield "half_precision", "", work.in_half_precision()
    if work.flops.any():  # or nothing would be left to fuse them into
        yield "fusion", "", work.without((work.kind == Kind.ELEMENT_WISE) & ~work.is_wait)
    if syncs:
        yield "no_waits", syncs[0].line, work.without(work.is_wait)
    if slowest := _slowest_module(modules):
        is_inside = np.array([slowest in ancestors(step.module) for step in steps])
        yield "half_the_work", slowest, work.scaled(np.where(is_inside, 0.5, 1))


def _slowest_module(modules: dict[str, ModuleTime]) -> str:
    children, name = children_of(modules), ""
    while name in children and modules[name].ms >= _NEARLY_ALL * modules[""].ms:
        real = (child for child in children[name] if not child.endswith(OWN_WORK))
        name = max(real, key=lambda child: modules[child].ms)
    return name
