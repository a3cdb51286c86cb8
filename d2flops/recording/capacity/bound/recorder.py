"""Recording a sample at capacity: once as usual, and then in trials of its made-up values."""

import gc
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from d2flops.errors import CapacityError, Error, StandInError, first_line
from d2flops.guard.model_guard import Loan
from d2flops.recording.capacity.bound.check import BoundCheck, Outcome
from d2flops.recording.capacity.bound.trials import Changes
from d2flops.recording.capacity.execution import Capacity, RanTooLong
from d2flops.recording.capacity.guesses import Site, Variation, cannot_go_on
from d2flops.recording.capacity.shapes import ShapeInference
from d2flops.recording.events import Entry, UnknownBranch
from d2flops.recording.recorder import Recorder
from d2flops.recording.taint.table import Marks
from d2flops.torch_utils.call import Call
from d2flops.torch_utils.source_lines import failing_line

# A trial is stopped after this many times the usual run's operators, plus a fixed number.
_LONGEST_TRIAL_FACTOR = 3
_LONGEST_TRIAL_EXTRA = 20_000


class Recording(NamedTuple):
    """One sample at capacity."""

    entries: list[Entry]
    #: The model drew no random number, so another sample of these shapes gives the same entries.
    is_repeatable: bool


class BoundedRecorder:
    """Records samples at capacity. Each one's entries name the lines where it is no upper bound.

    `needs_trials` is false for a model whose family vouches that capacity is one.
    """

    def __init__(self, recorder: Recorder, loan: Loan, needs_trials: bool) -> None:
        self._recorder, self._needs_trials = recorder, needs_trials
        self._generators, self._caches = loan.generators, loan.caches
        self._marks, self._shapes = Marks(), ShapeInference()

    def record(self, call: Call) -> Recording:
        before = self._generators.state()
        with ExitStack() as stack:  # Ctrl-C waits for its callbacks, but not for a `finally`
            stack.callback(self._evict_unknowns)
            run, usual = self._record_to_the_end(call, before)
            after, entries = self._generators.state(), run.ledger.since(0)
            if self._needs_trials and run.guesses.reads:
                entries += self._check(call, run, usual, before)
                self._generators.restore(after)
            return Recording(entries, not run.drew_random_numbers and after == before)

    def _evict_unknowns(self) -> None:
        if self._marks.by_key:
            self._caches.evict(self._marks.of)

    def _record_to_the_end(self, call: Call, drawn: bytes) -> tuple[Capacity, Variation]:
        """Run until the model no longer raises. Returns that run, and what it took."""
        usual = Variation()
        while True:
            run = Capacity(self._marks, self._shapes, usual)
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

    def _check(self, call: Call, run: Capacity, usual: Variation, drawn: bytes) -> list[Entry]:
        longest = _LONGEST_TRIAL_FACTOR * run.operators + _LONGEST_TRIAL_EXTRA

        def trial(changes: Changes) -> Outcome:
            self._generators.restore(drawn)  # so that only the changes can make a difference
            varied = Capacity(self._marks, self._shapes, replace(usual, changes=changes), longest)
            try:
                self._recorder.record(call, varied)
            except (CapacityError, RanTooLong, StandInError):
                return _outcome(varied)._replace(was_stopped=True)
            except Exception:
                pass  # a failed assertion costs nothing more, and the work before it still counts
            return _outcome(varied)

        check = BoundCheck(_outcome(run), trial)
        entries: list[Entry] = [*map(UnknownBranch, check.lines_that_may_cost_more(usual.negated))]
        if run.open_filters.before_work and check.filters_decide_the_cost():
            entries += run.open_filters.before_work
        return entries

    def finish(self) -> list[str]:
        """Notes for the report, once every sample has run."""
        if self._marks.by_key:
            gc.collect()
        if not self._marks.by_key:
            return []
        return [
            "Tensors from this count are still held outside the model, by a hook or a cache. "
            "They hold zeros, not results: discard them."
        ]


def _outcome(run: Capacity) -> Outcome:
    ledger, guesses = run.ledger, run.guesses
    return Outcome(
        ledger.macs, ledger.contractions, run.operators, guesses.reads, guesses.compared_counts
    )


def _read_just_before_the_end(run: Capacity) -> Site | None:
    """The latest read, unless counted work has followed it."""
    site = run.guesses.last_read
    if site and run.guesses.reads[site].contractions_at_last == run.ledger.contractions:
        return site
    return None


def _fails_on_made_up_values(error: Exception, site: Site | None) -> CapacityError:
    message = f": {first_line(error)}" if str(error) else ""
    reason = f"it fails on made-up values ({type(error).__name__}{message})"
    if site and site.line != failing_line(error):
        reason += f", last read at {site.line}"
    return cannot_go_on(failing_line(error), reason)
