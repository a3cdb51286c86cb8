"""Runs a model at capacity, and checks each value that it had to make up."""

import gc
from collections.abc import Hashable
from functools import partial
from typing import Any

from torch import Tensor

from d2flops.errors import Error, first_line
from d2flops.recording.capacity.bound_check import BoundCheck
from d2flops.recording.capacity.execution import Capacity
from d2flops.recording.capacity.guesses import Variation, cannot_go_on
from d2flops.recording.capacity.shapes import ShapeInference
from d2flops.recording.entries import Entry, Guess, UnknownBranch, is_work
from d2flops.recording.marks import Marks
from d2flops.recording.recorder import Recorder
from d2flops.runtime.call import Call
from d2flops.runtime.objects import Indescribable, Path, describe, map_tensors
from d2flops.runtime.source_lines import SourceLine, failing_line

# They say which image a sample is, and have no bearing on its cost.
_IDENTIFIERS = frozenset({"file_name", "image_id"})


class BoundedRecorder:
    """Records runs at capacity. Each names the lines where it is no upper bound."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._marks, self._shapes = Marks(), ShapeInference()
        self._negated: frozenset[SourceLine] = frozenset()
        self._check = BoundCheck()

    def signature(self, call: Call) -> Hashable:
        """Equal for two samples that must cost the same. None if there is no telling."""

        def without_pixels(tensor: Tensor, path: Path) -> Any:
            layout = tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad
            if self._recorder.pixels.holds_pixels(tensor, path):
                return layout
            return layout, hash(tensor.detach().cpu().contiguous().numpy().tobytes())

        try:
            inputs = map_tensors((call.args, call.kwargs), without_pixels)
            return describe(inputs, id, _IDENTIFIERS)
        except (Indescribable, TypeError, RuntimeError):
            return None

    def record(self, call: Call) -> list[Entry]:
        try:
            run = self._record_past_guards(call)
            entries = run.ledger.since(0)
            lines = self._check.examine(
                entries, run.guesses.first_filter, partial(self._trial, call)
            )
            return [*entries, *map(UnknownBranch, lines)]
        finally:
            if self._marks.by_key:
                self._recorder.caches.evict(self._marks.of)

    def _trial(
        self, call: Call, varied: dict[SourceLine, int], starved: bool
    ) -> tuple[list[Entry], Exception | None]:
        run = Capacity(self._marks, self._shapes, Variation(self._negated, varied, starved))
        try:
            return self._recorder.record(call, run), None
        except Exception as error:
            return run.ledger.since(0), error.with_traceback(None)

    def _record_past_guards(self, call: Call) -> Capacity:
        """`if bad.any(): raise` must read as false, which shows only by trying."""
        while True:
            run = Capacity(self._marks, self._shapes, Variation(self._negated))
            try:
                self._recorder.record(call, run)
                return run
            except Error:
                raise
            except Exception as error:
                entries = run.ledger.since(0)
                last = next((e for e in reversed(entries) if is_work(e) or type(e) is Guess), None)
                if type(last) is Guess and last.kind == "condition":
                    if last.line not in self._negated:
                        self._negated |= {last.line}
                        continue
                by_filter = run.decisions.decided and isinstance(error, RuntimeError | IndexError)
                if type(last) is not Guess and not by_filter:
                    raise
                cause = f"{type(error).__name__}: {first_line(error)}"
                reason = f"it fails on made-up values ({cause})"
                if type(last) is Guess and last.line != failing_line(error):
                    reason += f", last read at {last.line}"
                raise cannot_go_on(failing_line(error), reason) from error

    def finish(self) -> list[str]:
        if self._marks.by_key:
            gc.collect()
        if not self._marks.by_key:
            return []
        return [
            "Tensors from this count are still held outside the model, by a hook or a cache. "
            "They hold zeros, not results: discard them."
        ]
