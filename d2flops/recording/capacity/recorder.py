"""Runs a model at capacity, and checks each value that it had to make up."""

import gc
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from torch import Tensor, nn

from d2flops.errors import Error, first_line
from d2flops.recording.capacity.branches import BranchCheck
from d2flops.recording.capacity.execution import Capacity
from d2flops.recording.capacity.guesses import cannot_go_on
from d2flops.recording.capacity.replay import Replay
from d2flops.recording.capacity.shortcuts import Shortcuts
from d2flops.recording.entries import Entry, Guess, is_work
from d2flops.recording.recorder import Recorder
from d2flops.runtime.call import Call
from d2flops.runtime.interception import intercept_methods
from d2flops.runtime.objects import Indescribable, Path, describe, map_tensors
from d2flops.runtime.source_lines import failing_line

# They say which image a sample is, and have no bearing on its cost.
_IDENTIFIERS = frozenset({"file_name", "image_id"})


class CapacityRecorder(Recorder):
    execution_class = Capacity
    execution: Capacity

    def __init__(self, model: nn.Module, training: bool) -> None:
        super().__init__(model, training)
        self._replay = Replay(self)
        if not training:  # they bypass autograd
            self.execution.handlers.update(Shortcuts(self).handlers)
        self._branches = BranchCheck(self.execution, super().record, self.unknown_branches)

    def signature(self, call: Call) -> Hashable:
        """Equal for two samples that must cost the same. None if there is no telling."""

        def without_pixels(tensor: Tensor, path: Path) -> Any:
            layout = tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad
            if self.execution.is_pixels(tensor, path):
                return layout
            return layout, hash(tensor.detach().cpu().contiguous().numpy().tobytes())

        try:
            inputs = map_tensors((call.args, call.kwargs), without_pixels)
            return describe(inputs, id, _IDENTIFIERS)
        except (Indescribable, TypeError, RuntimeError):
            return None

    def run_module(self, name: str, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        run = partial(super().run_module, name, module, forward, args, kwargs)
        return self._reusing(name, module, (args, kwargs), run) if name else run()

    def intercept(self) -> None:
        super().intercept()
        intercept_methods(self.model, self._method)

    def _method(self, name: str, module: nn.Module, method: Any, args: Any, kwargs: Any) -> Any:
        run = partial(method, *args, **kwargs)
        if not self.is_recording() or not self.ledger.scopes:
            return run()
        # Its own work is charged to its caller.
        return self._reusing(name + self.ledger.scopes[-1].name, module, (args, kwargs), run)

    def _reusing(self, name: str, module: nn.Module, inputs: Any, run: Callable[[], Any]) -> Any:
        if self.training or self.execution.guesses.is_probing or self.caches.were_written:
            return run()
        return self._replay.call(name, module, inputs, run)

    def record(self, call: Call, after_forward: Callable[[], None] | None = None) -> list[Entry]:
        try:
            entries = self._record_past_guards(call, after_forward)
            self._branches.examine(call, entries)
            return entries
        finally:
            if self.execution.marks.by_key:
                self.caches.evict(self.execution.marks.of)

    def _record_past_guards(self, call: Call, after_forward: Any) -> list[Entry]:
        """`if bad.any(): raise` must read as false, which shows only by trying."""
        negated = self.execution.guesses.negated
        while True:
            try:
                return super().record(call, after_forward)
            except Error:
                raise
            except Exception as error:
                entries = self.execution.entries
                last = next((e for e in reversed(entries) if is_work(e) or type(e) is Guess), None)
                if type(last) is Guess and last.kind == "condition" and last.line not in negated:
                    negated.add(last.line)
                    self._replay.forget_calls()
                    continue
                by_filter = self.execution.decided and isinstance(error, RuntimeError | IndexError)
                if type(last) is not Guess and not by_filter:
                    raise
                cause = f"{type(error).__name__}: {first_line(error)}"
                reason = f"it fails on made-up values ({cause})"
                if type(last) is Guess and last.line != failing_line(error):
                    reason += f", last read at {last.line}"
                raise cannot_go_on(failing_line(error), reason) from error

    def finish(self) -> list[str]:
        if self.execution.marks.by_key:
            gc.collect()
        if not self.execution.marks.by_key:
            return []
        return [
            "Tensors from this count are still held outside the model, by a hook or a cache. "
            "They hold zeros, not results: discard them."
        ]
