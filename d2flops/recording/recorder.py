"""Setting a borrowed model up for recording, and putting it back after each run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from d2flops.anatomy import Anatomy
from d2flops.recording.entries import Entry
from d2flops.recording.measured import Measured
from d2flops.recording.pixels import PixelInputs
from d2flops.recording.run import Observer, Run
from d2flops.recording.weights import Weights
from d2flops.runtime.call import Call
from d2flops.runtime.gradients import substitute_parameters
from d2flops.runtime.guard import Isolation, isolated
from d2flops.runtime.interception import intercept_modules
from d2flops.runtime.randomness import Generators
from d2flops.runtime.shared_caches import SharedCaches
from d2flops.runtime.state import Snapshot
from d2flops.runtime.wrappers import bare_names


class _Switch:
    """Sends the modules' calls to the run in progress.

    The model refers to this and not to the recorder, so that the two form no reference cycle.
    """

    run: Run | None = None

    def __call__(self, name: str, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if self.run is None:
            return forward(*args, **kwargs)
        return self.run.module(name, module, forward, args, kwargs)


class Recorder:
    """Records any number of runs. Make it inside `borrowed`, which undoes its changes.

    `after_run` is called while the model is still as the run left it.
    """

    def __init__(
        self,
        model: nn.Module,
        training: bool,
        anatomy: Anatomy,
        libraries: Isolation,
        after_run: Callable[[], None] | None = None,
        observer: Observer | None = None,
    ) -> None:
        self._model, self._training, self._libraries = model, training, libraries
        self._after_run, self._observer = after_run, observer
        self.pixels = PixelInputs(model, anatomy)
        outermost = {bare: name for name, bare in reversed(bare_names(model).items())}
        self._box_heads = {outermost[head] for head in anatomy.box_heads}
        if training:
            substitute_parameters(model)
        self._weights = Weights(model)
        self._switch = _Switch()
        intercept_modules(model, self._switch)
        self._snapshot, self.caches = Snapshot(model), SharedCaches(model)

    def generators(self) -> Generators:
        """Those that the model may draw from."""
        return Generators([*self._snapshot.held_objects(), *self.caches.held_objects])

    def record(self, call: Call, execution: Measured | None = None) -> list[Entry]:
        """One run, by default a real one. The model is restored, so no run affects another."""
        execution = execution or Measured()
        run = Run(
            execution,
            self._training,
            self._snapshot,
            self._weights,
            self._box_heads,
            self._observer,
        )
        try:
            self._switch.run = run
            with isolated(self.caches, self._libraries), torch.set_grad_enabled(self._training):
                run.call(self._model, execution.begin(call, self.pixels, self._weights))
            if self._after_run:
                self._after_run()
            return execution.ledger.since(0)
        finally:
            self._switch.run = None
            self._snapshot.restore()
            execution.end()
