"""Recording a sample at capacity: once as usual, and then in trials of its made-up values."""

import gc
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from d2flops.errors import CapacityError, Error, StubError, first_line
from d2flops.guard.model_guard import ModelGuard
from d2flops.recording.capacity.bound.check import BoundCheck, Outcome
from d2flops.recording.capacity.bound.trials import Changes
from d2flops.recording.capacity.executor import Capacity, RanTooLong
from d2flops.recording.capacity.guesses import Site, Variation, cannot_go_on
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


class Recording(NamedTuple):
    """One sample at capacity."""

    events: list[Event]
    #: The model drew no random number, so another sample of these shapes gives the same entries.
    is_repeatable: bool


class BoundedRecorder:
    """Records samples at capacity. Each one's entries name the lines where it is no upper bound.

    `needs_trials` is false for a model whose family vouches that capacity is one.
    """

    def __init__(self, recorder: Recorder, guard: ModelGuard, needs_trials: bool) -> None:
        self._recorder, self._needs_trials = recorder, needs_trials
        self._generators, self._caches = guard.generators, guard.caches
        self._taints, self._shapes = TaintTable(), ShapeInference()

    def record(self, call: Call) -> Recording:
        before = self._generators.state()
        with ExitStack() as stack:  # Ctrl-C waits for its callbacks, but not for a `finally`
            stack.callback(self._evict_unknowns)
            run, usual = self._record_to_the_end(call, before)
            after, events = self._generators.state(), run.event_log.since(0)
            if self._needs_trials and run.guesses.reads:
                events += self._check(call, run, usual, before)
                self._generators.restore(after)
            return Recording(events, not run.drew_random_numbers and after == before)

    def _evict_unknowns(self) -> None:
        if self._taints.by_key:
            self._caches.evict(self._taints.of)

    def _record_to_the_end(self, call: Call, drawn: bytes) -> tuple[Capacity, Variation]:
        """Run until the model no longer raises. Returns that run, and what it took."""
        usual = Variation()
        while True:
            run = Capacity(self._taints, self._shapes, usual)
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
                    usual = replace(usual, negated=usual.negated | {site})
                elif run.used_a_cap:
                    # One use of a mask kept its cap and another lost it, so their lengths differ.
                    usual = Variation(ignores_caps=True)
                elif site or (run.decisions.decided and is_about_shapes):
                    raise _fails_on_made_up_values(error, site) from error
                else:
                    raise
            self._generators.restore(drawn)

    def _check(self, call: Call, run: Capacity, usual: Variation, drawn: bytes) -> list[Event]:
        longest = _LONGEST_TRIAL_FACTOR * run.operators + _LONGEST_TRIAL_EXTRA

        def trial(changes: Changes) -> Outcome:
            self._generators.restore(drawn)  # so that only the changes can make a difference
            varied = Capacity(self._taints, self._shapes, replace(usual, changes=changes), longest)
            try:
                self._recorder.record(call, varied)
            except (CapacityError, RanTooLong, StubError):
                return _outcome(varied)._replace(was_stopped=True)
            except Exception:
                pass  # a failed assertion costs nothing more, and the work before it still counts
            return _outcome(varied)

        check = BoundCheck(_outcome(run), trial)
        events: list[Event] = [*map(UnknownBranch, check.lines_that_may_cost_more(usual.negated))]
        if run.open_filters.before_work and check.filters_decide_the_cost():
            events += run.open_filters.before_work
        return events

    def finish(self) -> list[Note]:
        """Notes for the report, once every sample has run."""
        if self._taints.by_key:
            gc.collect()
        return [LeakedTensors()] if self._taints.by_key else []


def _outcome(run: Capacity) -> Outcome:
    event_log, guesses = run.event_log, run.guesses
    return Outcome(
        event_log.macs,
        event_log.contractions,
        run.operators,
        guesses.reads,
        guesses.compared_counts,
    )


def _read_just_before_the_end(run: Capacity) -> Site | None:
    """The latest read, unless counted work has followed it."""
    site = run.guesses.last_read
    if site and run.guesses.reads[site].contractions_at_last == run.event_log.contractions:
        return site
    return None


def _fails_on_made_up_values(error: Exception, site: Site | None) -> CapacityError:
    message = f": {first_line(error)}" if str(error) else ""
    reason = f"it fails on made-up values ({type(error).__name__}{message})"
    if site and site.line != failing_line(error):
        reason += f", last read at {site.line}"
    return cannot_go_on(failing_line(error), reason)
