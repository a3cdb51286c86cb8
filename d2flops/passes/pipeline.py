"""`run_pass`: the one way in which every pass goes over a model's samples.

It guards the model, shares the jobs among ranks and forked workers, shows progress, and keeps the
finished work on Ctrl-C. A pass plugs in by subclassing `Pass`.
"""

import gc
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice, takewhile
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from d2flops.errors import Error, Interrupted, WorkerError
from d2flops.guard.model_guard import ModelGuard, guarded
from d2flops.parallel import workers
from d2flops.planning.plan import Plan
from d2flops.planning.samples import samples_of
from d2flops.progress import progress
from d2flops.torch_utils.as_cuda.autocast import cuda_autocast_rules
from d2flops.torch_utils.as_cuda.kernels import cuda_kernels
from d2flops.torch_utils.interrupts import SafeInterrupts, Uninterrupted
from d2flops.torch_utils.precision import autocast_forward

Result = TypeVar("Result")


class Pass(Generic[Result]):
    """One analysis of a model's samples. `run_pass` calls its methods in the order below."""

    #: What the progress bar says.
    title = ""
    #: What this process has found so far. It is pickled, to be sent to the other ranks.
    totals: Any = None

    def __init__(self, *plans: Plan) -> None:
        """Most passes have one plan. With several, all their models are guarded at once."""
        self.plans, self.plan = plans, plans[0]
        #: For the progress bar: how many samples there are, where the jobs are no list.
        self.expected = self.plan.num_own_inputs

    def jobs(self) -> Iterable[Any]:
        """The units of work, by default the samples. Only a list can be shared among workers."""
        return samples_of(self.plan)

    def size(self, job: Any) -> int:
        """How many samples a job covers."""
        return 1

    def start(self, guards: list[ModelGuard], stack: ExitStack) -> None:
        """Set the guarded models up. The guards undo any change, and `stack` closes before them."""

    def run(self, job: Any) -> Any:
        """Do one job, and return what it found. This may be in a worker, so it stores nothing."""
        raise NotImplementedError

    def add(self, found: Any) -> None:
        """Add what `run` returned to `totals`."""

    def finish(self, totals: list[Any], partial: bool) -> Result:
        """The result, from every rank's `totals`. `partial` says that Ctrl-C cut the pass short."""
        raise NotImplementedError


class _Share(NamedTuple):
    """What one rank tells the others at the end of a pass."""

    totals: Any
    interrupted: bool
    failed: bool


def run_pass(analysis: Pass[Result], is_optional: bool = False) -> Result:
    """Run a pass. After Ctrl-C, every rank raises `Interrupted` with the result so far."""
    world, jobs = analysis.plan.world, analysis.jobs()
    shares: list[_Share] = []
    interrupted = failed = False
    try:
        with ExitStack() as stack:
            guards = [stack.enter_context(_guarded(plan)) for plan in analysis.plans]
            analysis.start(guards, stack)
            try:
                with SafeInterrupts():
                    _run_own_jobs(analysis, jobs, guards[0])
            except KeyboardInterrupt:
                interrupted = True
                world.ask_to_stop()
            except Error:
                if not is_optional:
                    raise
                failed = True
            with Uninterrupted():  # the work is done, and must not be lost now
                own = _Share(analysis.totals, interrupted or world.should_stop(), failed)
                gathered = world.gather(own)
                interrupted = any(share.interrupted for share in gathered)
                result = analysis.finish([share.totals for share in gathered], interrupted)
                shares = gathered
    except KeyboardInterrupt:
        if not shares:
            raise
        # Several ranks must agree to stop, which they will in their next pass.
        world.ask_to_stop()
        interrupted = interrupted or world.size == 1
    if interrupted:
        raise Interrupted(result)
    if any(share.failed for share in shares):
        raise Error("The optional pass failed on a rank.")
    return result


def run_optional_pass(analysis: Pass[Result]) -> Result | None:
    """Run a pass that the report can do without. None if the model fails in it."""
    try:
        return run_pass(analysis, is_optional=True)
    except WorkerError:
        raise
    except Error:  # every rank meets the same one here, so they stay in step
        return None


@contextmanager
def _guarded(plan: Plan) -> Iterator[ModelGuard]:
    """The plan's model, in the mode and precision of a pass, until it is restored."""
    subject, settings = plan.subject, plan.settings
    with ExitStack() as stack:
        if plan.mode == "capacity" and not plan.has_own_inputs:
            # Capacity mode spends its time in Python, and next to none in arithmetic.
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)  # more threads would only spin
            if not gc.get_freeze_count():  # the caller's own frozen objects must stay frozen
                stack.callback(gc.unfreeze)
                gc.freeze()  # or each collection would walk all of torch's objects
        is_eager = plan.purpose != "time"  # a compiled model is timed as it is
        guard = stack.enter_context(guarded(subject.runnable, settings.training, is_eager))
        if settings.sequence:
            stack.enter_context(guard.keeping_state())
        # The steps that a family skips at capacity have no MACs, but they do take memory.
        subject.adjust(plan.mode if plan.purpose == "count" else "measured", settings.shape)
        if plan.as_on_a_gpu and plan.device.type == "cpu":
            stack.enter_context(cuda_autocast_rules())
            stack.enter_context(cuda_kernels(subject.model))
        autocast_forward(subject.model, settings.precision)
        yield guard


def _run_own_jobs(analysis: Pass[Any], jobs: Iterable[Any], guard: ModelGuard) -> None:
    """Run this rank's share of the jobs, and add what they find to the pass's totals."""
    world, title, expected = analysis.plan.world, analysis.title, analysis.expected
    own_jobs: Iterable[Any] = islice(jobs, world.rank, None, world.size)
    if isinstance(jobs, list):
        own_jobs = list(own_jobs)
        expected = sum(map(analysis.size, own_jobs))
    if world.size > 1:
        title += f" (1 of {world.size} shares)"
    with ExitStack() as stack:
        results = _results(analysis, own_jobs, guard, stack)
        # The progress bar has a thread, so it starts after the workers have been forked.
        advance = stack.enter_context(progress(title, expected))
        for size, found in results:
            with Uninterrupted():
                analysis.add(found)
            advance(size)


def _results(
    analysis: Pass[Any], jobs: Iterable[Any], guard: ModelGuard, stack: ExitStack
) -> Iterator[tuple[int, Any]]:
    """Each job's size and what it found, in order. Any workers live as long as `stack`."""

    def work(job: Any) -> tuple[int, Any]:
        try:
            return analysis.size(job), analysis.run(job)
        except Error as error:
            if plan.has_own_pipeline or not plan.subject.changes_targets_after(error):
                raise
        return analysis.size(job), analysis.run(job)

    plan, first = analysis.plan, []
    if isinstance(jobs, list) and (count := _num_workers(plan, len(jobs))) > 1:
        training, state = plan.settings.training, guard.generators.own_state()
        # The first run loads much of torch's shape code, which the workers then inherit.
        # A backward pass is left to them: it may start threads that cannot be forked.
        if not training or guard.generators.own:
            first, jobs = [work(jobs[0])], jobs[1:]
        # Each worker would draw the same numbers from its copy of a model's own generator.
        drew_nothing = guard.generators.own_state() == state
        if drew_nothing and (not training or workers.can_fork_for_training()):
            rest = stack.enter_context(workers.results_from_workers(work, jobs, count))
            return chain(first, rest)
    return chain(first, map(work, takewhile(lambda _: not plan.world.should_stop(), jobs)))


def _num_workers(plan: Plan, num_jobs: int) -> int:
    if plan.world.size > 1 or plan.device.type != "cpu" or not workers.can_fork():
        return 1
    # A training mapper may mix in earlier images, and timing needs the targets that a count chose.
    settings = plan.settings
    if settings.sequence or (settings.training and (plan.mapper is not None or settings.latency)):
        return 1
    if plan.settings.workers is not None:
        return min(plan.settings.workers, num_jobs)
    # In measured mode torch's own threads already use every core.
    return workers.workers_worth_starting(num_jobs) if plan.mode == "capacity" else 1
