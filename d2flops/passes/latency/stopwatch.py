"""Timing single runs of a guarded model."""

from collections import Counter
from contextlib import ExitStack
from time import perf_counter
from typing import Any

import torch
from torch import nn

from d2flops.errors import InputError
from d2flops.guard.gradients import differentiable_results, substitute_parameters
from d2flops.guard.interception import intercept_modules
from d2flops.guard.model_guard import ModelGuard
from d2flops.guard.snapshot import Snapshot
from d2flops.torch_utils.call import Call, first_float_weight
from d2flops.torch_utils.devices import allocator_of, cuda_on_cpu, synchronize
from d2flops.torch_utils.interrupts import safe_point
from d2flops.torch_utils.objects import map_tensors, memory_of, private_copy, tensors_in


class Stopwatch:
    """Runs the model as its user would: forward without gradients, or forward and backward."""

    def __init__(self, guard: ModelGuard, training: bool, has_state: bool) -> None:
        """If the model `has_state`, each run is undone, so that all start from the same state."""
        self._model, self._training, self._has_state = guard.model, training, has_state
        self.device = first_float_weight(guard.model).device
        if self.device.type == "meta":
            raise InputError("Nothing is computed on the meta device, so it cannot be timed there.")
        self._leaves = substitute_parameters(guard.model) if training else {}
        #: None until the first run has shown whether the model asks for a GPU that it is not on.
        self._calls_cuda: bool | None = None if self.device.type == "cpu" else False
        #: The most that the device's allocator has held for the model and one run.
        self.allocator_peak: int | None = None
        #: The time of the latest run's backward pass, once modules are timed.
        self.backward_seconds = 0.0
        self._times_modules = False

    def saved_state(self) -> Snapshot:
        state = Snapshot(self._model)
        state.copy_everything(but_parameters=True)
        return state

    def seconds(self, call: Call, keeps_state: bool = False) -> float:
        """Time one run. Copying the inputs, which the model may overwrite, is not timed."""
        if self._calls_cuda is None:
            # Redirecting `.cuda()` slows every operator down, so only a model that needs it pays.
            self._calls_cuda = False
            try:
                return self.seconds(call, keeps_state)
            except (AssertionError, RuntimeError):
                self._calls_cuda = True
        safe_point()
        with ExitStack() as stack:
            stack.callback(Snapshot(call, copy_buffers=True).restore)
            stack.callback(self._drop_gradients)
            if self._has_state and not keeps_state:
                stack.callback(self.saved_state().restore)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad() if self._training else torch.no_grad())
            if self._calls_cuda:
                stack.enter_context(cuda_on_cpu())
            return self._timed_with_peak(map_tensors(call, private_copy))

    def _timed(self, call: Call) -> float:
        start = self._now()
        output = self._model(*call.args, **call.kwargs)
        if self._training:
            middle = self._now() if self._times_modules else start
            results = differentiable_results(output)
            torch.autograd.backward(results, list(map(torch.ones_like, results)))
            self.backward_seconds = self._now() - middle
        return self._now() - start

    def _now(self) -> float:
        synchronize(self.device)
        return perf_counter()

    def _drop_gradients(self) -> None:
        for leaves in self._leaves.values():
            for leaf in leaves:
                leaf.grad = None

    def _timed_with_peak(self, call: Call) -> float:
        """Time a run, and record the allocator's peak, less what else the process holds there."""
        if (allocator := allocator_of(self.device)) is None:
            return self._timed(call)
        tensors = [*self._model.parameters(), *self._model.buffers(), *tensors_in(call)]
        memories = {id(m): m for m in (memory_of(t) for t in tensors if t.device == self.device)}
        own = sum(m.nbytes() for m in memories.values() if isinstance(m, torch.UntypedStorage))
        others = allocator.memory_allocated(self.device) - own
        allocator.reset_peak_memory_stats(self.device)
        seconds = self._timed(call)
        peak = allocator.max_memory_allocated(self.device) - others
        self.allocator_peak = max(peak, self.allocator_peak or 0)
        return seconds

    def time_modules(self) -> Counter[str]:
        """From now on, add each module's seconds to the result. That slows the model down."""
        totals: Counter[str] = Counter()
        running: Counter[str] = Counter()

        def timed(name: str, _: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
            is_recomputed = bool(name) and not running[""]  # by a checkpoint, in the backward pass
            if running[name] or is_recomputed:
                return forward(*args, **kwargs)
            running[name], start = 1, self._now()
            try:
                return forward(*args, **kwargs)
            finally:
                totals[name] += self._now() - start  # type: ignore[assignment]
                running[name] = 0

        self._times_modules = True
        intercept_modules(self._model, timed)
        return totals
