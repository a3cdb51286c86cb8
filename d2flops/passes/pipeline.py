"""Counting one model over its planned data: shared among processes, and interruptible."""

import gc
import io
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice, takewhile
from typing import TextIO

import torch

from d2flops.errors import Error, WorkerError
from d2flops.parallel.distributed import World
from d2flops.parallel.workers import (
    can_fork,
    can_fork_for_training,
    results_from_workers,
    workers_worth_starting,
)
from d2flops.passes.borrowing import counter_for
from d2flops.passes.cost.sample_counter import SampleCounter
from d2flops.passes.cost.totals import Totals
from d2flops.passes.jobs import Done, Job, count_job, jobs_of
from d2flops.passes.progress import progress
from d2flops.planning.plan import Plan
from d2flops.results.cost_data import ReportData
from d2flops.torch_utils.call import first_float_weight
from d2flops.torch_utils.interrupts import SafeInterrupts, Uninterrupted


@dataclass
class _Share:
    """What one member of the team did."""

    totals: Totals = field(default_factory=Totals)
    skipped: int = 0
    interrupted: bool = False
    failed: bool = False


@dataclass
class Pipeline:
    """Runs plans, as one member of a team."""

    world: World = field(default_factory=World)
    #: Where progress shows, if that is a terminal. None is stderr.
    terminal: TextIO | None = None
    #: Ctrl-C has cut a count short, here or in another member.
    interrupted: bool = False

    def count(self, plan: Plan, label: str = "Counting") -> ReportData:
        """The figures over every member's share. After Ctrl-C they are marked as partial."""
        data = self._count(plan, label, may_fail=False)
        assert data is not None
        return data

    def try_count(self, plan: Plan, label: str) -> ReportData | None:
        """For a count that the report can do without: None if it fails or is interrupted."""
        try:
            data = self._count(plan, label, may_fail=True)
        except WorkerError:
            raise
        except Error:  # from before the count, where every member of the team meets the same one
            return None
        except KeyboardInterrupt:
            if self.world.size > 1:  # the others are waiting for our share
                raise
            self.interrupted = True
            return None
        return None if data is None or data.partial else data

    def _count(self, plan: Plan, label: str, may_fail: bool) -> ReportData | None:
        settings, jobs, own, data = plan.settings, jobs_of(plan), _Share(), None
        try:
            with ExitStack() as stack:
                if plan.mode == "capacity":
                    stack.enter_context(_tuned_for_python())
                counter = stack.enter_context(
                    counter_for(
                        plan.subject,
                        plan.mode,
                        settings.training,
                        settings.shape,
                        plan.checks_the_bound,
                        settings.precision,
                        tracks_memory=plan.purpose == "memory",
                    )
                )
                try:
                    with SafeInterrupts():
                        self._count_share(plan, counter, jobs, label, own)
                except KeyboardInterrupt:
                    own.interrupted = True
                    self.world.call_off()
                except Error:
                    if not may_fail:
                        raise
                    own.failed = True
                with Uninterrupted():  # the work is done, and must not be lost now
                    own.interrupted |= self.world.is_called_off()
                    shares = self.world.gather(own)
                    data = _joint_report(shares, counter)
        except KeyboardInterrupt:
            if data is None:
                raise
            # A team's members must agree to stop, which they will in their next count.
            self.world.call_off()
            self.interrupted = self.world.size == 1
        self.interrupted |= data.partial
        return None if any(share.failed for share in shares) else data

    def _count_share(
        self, plan: Plan, counter: SampleCounter, jobs: Iterable[Job], label: str, own: _Share
    ) -> None:
        world, expected = self.world, None
        if isinstance(jobs, list):
            jobs = jobs[world.rank :: world.size]
            expected = sum(map(len, jobs))
        else:
            jobs = islice(jobs, world.rank, None, world.size)
        if world.size > 1:
            label += f" (1 of {world.size} shares)"
        terminal = io.StringIO() if world.rank else self.terminal
        with ExitStack() as stack:
            results = self._results(plan, counter, jobs, stack)
            # The progress bar has a thread, so it starts after the workers have been forked.
            show = stack.enter_context(progress(label, expected, terminal))
            for done in results:
                with Uninterrupted():
                    for samples in done.samples:
                        own.totals.add(samples)
                    own.skipped += done.skipped
                show(len(done))

    def _results(
        self, plan: Plan, counter: SampleCounter, jobs: Iterable[Job], stack: ExitStack
    ) -> Iterator[Done]:
        """Any workers live as long as `stack`."""
        work = partial(count_job, plan, counter)
        first: list[Done] = []
        if isinstance(jobs, list) and (workers := self._workers(plan, len(jobs))) > 1:
            drawn = counter.generators.own_state()
            # The first run loads much of torch's shape code, which the workers then inherit.
            # A backward pass is left to them: it may start threads that cannot be forked.
            if not plan.settings.training or counter.generators.own:
                first, jobs = [work(jobs[0])], jobs[1:]
            # Each worker would draw the same numbers from its copy of a model's own generator.
            is_safe = counter.generators.own_state() == drawn
            if is_safe and (not plan.settings.training or can_fork_for_training()):
                return chain(first, stack.enter_context(results_from_workers(work, jobs, workers)))
        return chain(first, map(work, takewhile(lambda _: not self.world.is_called_off(), jobs)))

    def _workers(self, plan: Plan, jobs: int) -> int:
        is_on_cpu = first_float_weight(plan.subject.model).device.type == "cpu"
        if self.world.size > 1 or not is_on_cpu or not can_fork():
            return 1
        if plan.mapper is not None and plan.settings.training:  # it may mix in earlier images
            return 1
        if plan.settings.workers is not None:
            return min(plan.settings.workers, jobs)
        # In measured mode torch's own threads already use every core.
        return workers_worth_starting(jobs) if plan.mode == "capacity" else 1


def _joint_report(shares: list[_Share], counter: SampleCounter) -> ReportData:
    totals = Totals()
    for share in shares:
        totals.merge(share.totals)
    data = counter.report(totals)
    data.skipped_images = sum(share.skipped for share in shares)
    data.partial = any(share.interrupted for share in shares)
    return data


@contextmanager
def _tuned_for_python() -> Iterator[None]:
    """Capacity mode spends its time in Python, and next to none in arithmetic."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # more threads would only spin
        if not gc.get_freeze_count():  # the caller's own frozen objects must stay frozen
            stack.callback(gc.unfreeze)
            gc.freeze()  # or each collection would walk all of torch's objects
        yield
