"""Records a sample in capacity mode, and then reruns it in trials with other made-up values."""

import gc
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import NamedTuple

from d2flops.errors import CapacityError, Error, StubError, first_line
from d2flops.guard.model_guard import ModelGuard
from d2flops.recording.capacity.bound.check import BoundCheck, Changes, RunSummary
from d2flops.recording.capacity.executor import CapacityExecutor, RanTooLong
from d2flops.recording.capacity.guesses import ReadKind, Site, Variation, cannot_go_on
from d2flops.recording.capacity.shapes import ShapeInference
from d2flops.recording.events import Event, UnknownBranch
from d2flops.recording.recorder import Recorder
from d2flops.recording.taint.table import TaintTable
from d2flops.results.notes import LeakedTensors, Note
from d2flops.torch_utils.call import Call
from d2flops.torch_utils.source_lines import failing_line

# A trial is stopped after this many times the usual run's operators, plus a fixed number.
_LONGEST_TRIAL_FACTOR = 3
_LONGEST_TRIAL_EXTRA = 20_000
# Trials that run fewer operators than this, all together, take too little time to be worth sparing.
_FEW_OPERATORS = 1_000


class Recording(NamedTuple):
    """The events of one sample."""

    events: list[Event]
    #: The model drew no random number, so another sample of these shapes gives the same events.
    is_repeatable: bool


class BoundedRecorder:
    """Records samples at capacity. Their events name the lines where a count is no upper bound.

    `needs_trials` is false if the model's family knows that no value can raise its cost.
    """

    def __init__(self, recorder: Recorder, guard: ModelGuard, needs_trials: bool) -> None:
        self._recorder, self._needs_trials = recorder, needs_trials
        self._generators, self._caches = guard.generators, guard.caches
        self._is_a_sequence = guard.keeps_state
        self._taints, self._shapes = TaintTable(), ShapeInference()
        #: For each path through the model that has had trials: whether its filters decide the cost.
        self._tried: dict[Hashable, bool] = {}
        #: Whether a run has trials even if an earlier run that had them took the same path.
        self.repeats_trials = True

    def record(
        self,
        call: Call,
        usual: Variation = Variation(),  # noqa: B008  (it is immutable)
        make_executor: Callable[..., CapacityExecutor] = CapacityExecutor,
        has_trials: bool = True,
    ) -> Recording:
        before = self._generators.state()
        with ExitStack() as stack:  # Ctrl-C waits for its callbacks, but not for a `finally`
            if not self._is_a_sequence:
                stack.callback(self.evict_unknowns)
            run, usual = self._run_to_the_end(call, before, usual, make_executor)
            after, events = self._generators.state(), run.log.since(0)
            if self._needs_trials and has_trials and run.guesses.reads:
                events += self._check(call, run, usual, before)
                self._generators.restore(after)
            return Recording(events, not run.drew_random_numbers and after == before)

    def evict_unknowns(self) -> None:
        """Take the run's tensors that have no values out of any cache that kept them."""
        if self._taints.by_id:
            self._caches.evict(self._taints.of)

    def _run_to_the_end(
        self,
        call: Call,
        rng: bytes,
        first: Variation,
        make_executor: Callable[..., CapacityExecutor],
    ) -> tuple[CapacityExecutor, Variation]:
        """Retry with other guesses while the model raises. Return the last run and its guesses."""
        usual = first
        while True:
            run = make_executor(self._taints, self._shapes, usual)
            try:
                self._recorder.record(call, run)
                return run, usual
            except Error:
                raise
            except Exception as error:
                site = _read_just_before_the_end(run)
                is_about_shapes = isinstance(error, RuntimeError | IndexError | AssertionError)
                if site and run.guesses.last_was_a_condition and site not in usual.negated:
                    # `if bad.any(): raise` must read as false, which shows only by trying.
                    usual = usual._replace(negated=usual.negated | {site})
                elif run.used_a_cap:
                    # One use of a mask kept its cap and another lost it, so their lengths differ.
                    usual = first._replace(ignores_caps=True)
                elif site or (run.decisions.decided and is_about_shapes):
                    raise _fails_on_made_up_values(error, site) from error
                else:
                    raise
            self._generators.restore(rng)

    def _check(
        self, call: Call, run: CapacityExecutor, usual: Variation, rng: bytes
    ) -> list[Event]:
        """Run the trials, each from the random state `rng`. Return the events that they add."""
        if self._is_a_sequence:  # a value may raise a later frame's cost, which no trial would show
            reads = run.guesses.reads
            first = min(reads, key=lambda site: reads[site].kind is ReadKind.FILTER)
            return [UnknownBranch(first.line)]
        path = _path_of(run)
        if path in self._tried and not self.repeats_trials:
            return [*run.open_filters.before_work] if self._tried[path] else []
        longest = _LONGEST_TRIAL_FACTOR * run.operators + _LONGEST_TRIAL_EXTRA

        def trial(changes: Changes) -> RunSummary:
            self._generators.restore(rng)  # so that only the changes can make a difference
            variation = usual._replace(changes=changes)
            varied = CapacityExecutor(self._taints, self._shapes, variation, longest)
            try:
                self._recorder.record(call, varied)
            except (CapacityError, RanTooLong, StubError):
                return _summary(varied)._replace(was_stopped=True)
            except Exception:
                pass  # a failed assertion costs nothing more, and the work before it still counts
            return _summary(varied)

        check = BoundCheck(_summary(run), trial)
        events: list[Event] = [*map(UnknownBranch, check.lines_that_may_cost_more(usual.negated))]
        filters_decide = bool(run.open_filters.before_work) and check.filters_decide_the_cost()
        if check.operators_spent >= _FEW_OPERATORS:
            self._tried[path] = filters_decide
        return [*events, *run.open_filters.before_work] if filters_decide else events

    def finish(self) -> list[Note]:
        """Notes for the report, once every sample has run."""
        if self._is_a_sequence:  # the model still holds its state
            return []
        if self._taints.by_id:
            gc.collect()  # only a reference cycle may be holding them
        return [LeakedTensors()] if self._taints.by_id else []


def _summary(run: CapacityExecutor) -> RunSummary:
    reads, counts = run.guesses.reads, run.guesses.compared_counts
    return RunSummary(run.log.macs, run.log.contractions, run.operators, reads, counts)


def _path_of(run: CapacityExecutor) -> Hashable:
    """A key that is equal for runs that read the same values, between as many contractions."""
    reads = [
        (site, one.kind, one.contractions_at_first, one.contractions_at_last)
        for site, one in run.guesses.reads.items()
    ]
    open_lines = frozenset(event.line for event in run.open_filters.before_work)
    return tuple(reads), run.log.contractions, frozenset(run.guesses.compared_counts), open_lines


def _read_just_before_the_end(run: CapacityExecutor) -> Site | None:
    """Where the model last read a made-up value, unless counted work has followed it."""
    site = run.guesses.last_read
    is_last = site and run.guesses.reads[site].contractions_at_last == run.log.contractions
    return site if is_last else None


def _fails_on_made_up_values(error: Exception, site: Site | None) -> CapacityError:
    message = f": {first_line(error)}" if str(error) else ""
    reason = f"it fails on made-up values ({type(error).__name__}{message})"
    if site and site.line != failing_line(error):
        reason += f", last read at {site.line}"
    return cannot_go_on(failing_line(error), reason)
