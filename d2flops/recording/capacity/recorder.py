"""Runs a model at capacity, and checks each value that it had to make up."""

import gc
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from torch import Tensor, nn

from d2flops.errors import CapacityError, Error, first_line
from d2flops.recording.capacity.execution import Capacity
from d2flops.recording.capacity.guesses import cannot_go_on
from d2flops.recording.capacity.leftovers import SharedCaches
from d2flops.recording.capacity.replay import Replay
from d2flops.recording.capacity.shortcuts import Shortcuts
from d2flops.recording.entries import Entry, Guess, is_work, total_macs
from d2flops.recording.recorder import Recorder
from d2flops.runtime.call import Call
from d2flops.runtime.interception import intercept_methods
from d2flops.runtime.objects import Indescribable, Path, describe, map_tensors
from d2flops.runtime.source_lines import SourceLine, failing_line

# They say which image a sample is, and have no bearing on its cost.
_IDENTIFIERS = frozenset({"file_name", "image_id"})
_OTHER_NUMBERS = (-1000, 1000)


class CapacityRecorder(Recorder):
    execution_class = Capacity
    execution: Capacity

    def __init__(self, model: nn.Module, training: bool) -> None:
        super().__init__(model, training)
        self._replay = Replay(self)
        if not training:  # they bypass autograd
            self.execution.handlers.update(Shortcuts(self).handlers)
        self._caches = SharedCaches(model)
        self._examined: set[SourceLine] = set()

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
        if self.training or self.execution.guesses.varied:
            return run()
        return self._replay.call(name, module, inputs, run)

    def record(self, call: Call, after_forward: Callable[[], None] | None = None) -> list[Entry]:
        try:
            entries = self._record_past_guards(call, after_forward)
            self._examine(call, entries)
            return entries
        finally:
            if self.execution.marks.by_key:
                self._caches.evict(self.execution.marks.of)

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

    def _examine(self, call: Call, entries: list[Entry]) -> None:
        """Name each line, once, at which another value could have changed the count."""
        guesses = [(at, e) for at, e in enumerate(entries) if type(e) is Guess]
        guesses = [(at, guess) for at, guess in guesses if guess.line not in self._examined]
        if not guesses:
            return
        last_work = max((at for at, entry in enumerate(entries) if is_work(entry)), default=-1)
        macs, late_numbers = total_macs(entries), []
        for at, (line, kind) in guesses:
            if line in self._examined:
                continue
            self._examined.add(line)
            if kind == "number" and at > last_work:
                late_numbers.append(line)
            elif kind == "number" or self._differs(call, {line: 0}, macs):
                self.unknown_branches.append(str(line))
        # No work followed these, but with another value some might have.
        if late_numbers and any(
            self._differs(call, dict.fromkeys(late_numbers, other), macs)
            for other in _OTHER_NUMBERS
        ):
            self.unknown_branches += map(str, late_numbers)

    def _differs(self, call: Call, varied: dict[SourceLine, int], macs: int) -> bool:
        self.execution.guesses.varied = varied
        try:
            return total_macs(super().record(call)) != macs
        except CapacityError:
            return True
        except Exception:
            # An assertion costs nothing more. Work done before the failure still tells.
            return total_macs(self.execution.entries) > macs
        finally:
            self.execution.guesses.varied = {}

    def finish(self) -> list[str]:
        if self.execution.marks.by_key:
            gc.collect()
        if not self.execution.marks.by_key:
            return []
        return [
            "Tensors from this count are still held outside the model, by a hook or a cache. "
            "They hold zeros, not results: discard them."
        ]
