"""The way in: sets a model up for recording, runs it, and restores it after each run."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from d2flops.anatomy import Anatomy
from d2flops.guard.gradients import substitute_parameters
from d2flops.guard.interception import intercept_modules
from d2flops.guard.model_guard import LibraryContext, ModelGuard
from d2flops.guard.snapshot import Snapshot
from d2flops.guard.state import AttributeNames, is_state
from d2flops.recording.events import ChangedState, Event, FilledCache
from d2flops.recording.executor import Executor
from d2flops.recording.taint.pixels import PixelInputs
from d2flops.recording.taint.table import TaintTable
from d2flops.recording.taint.weights import WeightStorages
from d2flops.recording.tracker import OpTracker
from d2flops.torch_utils.call import Call
from d2flops.torch_utils.wrappers import bare_names


class _Switch:
    """Sends the modules' calls to the tracker of the run in progress.

    The model refers to this and not to the recorder, so that the two form no reference cycle.
    """

    tracker: OpTracker | None = None

    def __call__(self, name: str, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if self.tracker is None:
            return forward(*args, **kwargs)
        return self.tracker.module(name, module, forward, args, kwargs)


class Recorder:
    """Records runs of the model that `guard` holds. The guard undoes its changes to the model.

    `libraries` isolates the state of the model's libraries during each run. `after_run` is called
    while the model is still as the run left it.
    """

    def __init__(
        self,
        guard: ModelGuard,
        training: bool,
        anatomy: Anatomy,
        libraries: LibraryContext,
        after_run: Callable[[], None] | None = None,
        tracker_class: Callable[..., OpTracker] = OpTracker,
    ) -> None:
        model = guard.model
        self._guard, self._training, self._libraries = guard, training, libraries
        self._after_run, self._tracker_class = after_run, tracker_class
        #: Whether a run also lists the shapes that its modules return.
        self.lists_outputs = False
        self.pixels = PixelInputs(model, anatomy)
        outermost = {bare: name for name, bare in reversed(bare_names(model).items())}
        self._box_heads = {outermost[head] for head in anatomy.box_heads}
        if training:
            substitute_parameters(model)
        self._weights = WeightStorages(model)
        self._switch = _Switch()
        intercept_modules(model, self._switch)
        self._snapshot = Snapshot(model)
        self._attributes = AttributeNames(model)
        self._taints_of_a_sequence = TaintTable()

    def record(self, call: Call, executor: Executor | None = None) -> list[Event]:
        """Run the model on one sample, by default for real, and return the events in order.

        The model is restored afterwards, so no run affects another, unless the guard keeps its
        state. Then only a run that raises is undone.
        """
        guard, keeps_state = self._guard, self._guard.keeps_state
        executor = executor or Executor(self._taints_of_a_sequence if keeps_state else None)
        snapshot = Snapshot(guard.model, earlier=guard.snapshot) if keeps_state else self._snapshot
        tracker = self._tracker_class(
            executor, self._training, snapshot, self._weights, self._box_heads, self.lists_outputs
        )
        with ExitStack() as stack:  # Ctrl-C waits for its callbacks, but not for a `finally`
            undoing = stack.enter_context(ExitStack())
            undoing.callback(executor.end)
            undoing.callback(self._restore, snapshot, executor)
            # This comes before the restoring, which would take the tracker for the model's state.
            stack.callback(setattr, self._switch, "tracker", None)
            self._switch.tracker = tracker
            grad_mode = torch.enable_grad() if self._training else torch.no_grad()
            with guard.run(call, self._libraries, adds_mode=False) as is_on_cpu, grad_mode:
                given = executor.begin(call, self.pixels, self._weights)
                tracker.call(guard.model, given, is_on_cpu)
            if self._after_run:
                self._after_run()
            if keeps_state:
                undoing.pop_all()
        return executor.log.since(0)

    def _restore(self, snapshot: Snapshot, executor: Executor) -> None:
        """Restore the model, and log the state that the run had left in it."""
        changes = snapshot.restore()
        if self._training:  # where batch norm overwrites its statistics
            changes = [change for change in changes if not isinstance(change.holder, torch.Tensor)]
        state = (change for change in changes if is_state(change, executor.taints.of))
        attributes = {*filter(None, map(self._attributes.of, state))}
        executor.log.add(*map(ChangedState, attributes))
        if changes and not attributes:
            executor.log.add(FilledCache())
