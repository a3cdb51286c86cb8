"""Running one training step without the update, and recording what each parameter saw of it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from d2flops.anatomy import ancestors
from d2flops.errors import InputError
from d2flops.families.registry import isolated_libraries
from d2flops.guard.gradients import losses_in, substitute_parameters
from d2flops.guard.interception import intercept_modules
from d2flops.guard.model_guard import ModelGuard
from d2flops.guard.snapshot import Snapshot, WriteWatch
from d2flops.passes.unused.cuts import CutTracer
from d2flops.results.diagnosis_data import Cut
from d2flops.torch_utils import private
from d2flops.torch_utils.call import Call
from d2flops.torch_utils.objects import map_tensors, private_copy


@dataclass
class Outcome:
    """What one trainable parameter saw of one step."""

    #: How often its gradient accumulator ran. DDP waits for exactly one run, gradient or not.
    arrivals: int = 0
    has_gradient: bool = False
    is_nonzero: bool = False
    #: The rest is filled in only if it got no gradient. Some call computed with the parameter.
    took_part: bool = False
    module_ran: bool = False
    cut: Cut | None = None


class Probe:
    """Runs training steps on a guarded model. `loss` turns its output into a loss, if need be."""

    def __init__(self, guard: ModelGuard, loss: Callable[[Any], Any] | None) -> None:
        self._model = model = guard.model
        self._guard, self._loss = guard, loss
        self._leaves = substitute_parameters(model)
        #: The modules that ran in this step, and whether each is scripted.
        self._ran: dict[str, bool] = {}
        intercept_modules(model, self._module)
        self._snapshot = Snapshot(model)

    def _module(self, name: str, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        self._ran[name] = isinstance(module, torch.jit.ScriptModule)
        return forward(*args, **kwargs)

    def step(self, call: Call, batch: str, require_finite: bool = True) -> dict[str, Outcome]:
        """Each trainable parameter's outcome. `batch` is what an error calls this batch."""
        outcomes = {name: Outcome() for name in self._leaves}
        tracer = CutTracer(leaf for leaves in self._leaves.values() for leaf in leaves)
        self._ran.clear()
        with ExitStack() as stack:
            stack.callback(self._snapshot.restore)
            stack.enter_context(self._guard.run(call, isolated_libraries))
            stack.enter_context(torch.enable_grad())
            for name, leaves in self._leaves.items():
                for leaf in leaves:
                    stack.enter_context(_watching(leaf, outcomes[name]))
            args, kwargs = map_tensors((call.args, call.kwargs), private_copy)
            with WriteWatch(self._snapshot), tracer:
                output = self._model(*args, **kwargs)
                output = output if self._loss is None else self._loss(output)
            losses = self._checked_losses(output, batch, require_finite)
            roots = [term for term in losses if term.requires_grad]
            seeds = [torch.ones_like(term) for term in roots]
            tracer.in_backward = True
            with WriteWatch(self._snapshot), tracer:
                private.run_backward(roots, seeds)
            self._explain(outcomes, tracer, losses)
        return outcomes

    def _checked_losses(self, output: Any, batch: str, require_finite: bool) -> list[Tensor]:
        losses = losses_in(output)
        if not losses:
            source = "The model" if self._loss is None else "The `loss=` function"
            shape = f" of shape {tuple(output.shape)}" if isinstance(output, Tensor) else ""
            raise InputError(
                f"{source} returned no loss on {batch}, but a {type(output).__name__}{shape}. "
                "Give the model its targets, or give diagnose_parameters a `loss=` function from "
                "output to scalar."
            )
        for name, term in losses.items() if require_finite else ():
            if not torch.isfinite(term).all():
                raise InputError(
                    f"The loss is not finite on {batch}: {name} is {term.sum().item()}, and its "
                    "gradients mean nothing. Check the batch, or load trained weights."
                )
        if not any(term.requires_grad for term in losses.values()):
            raise InputError(
                f"The loss has no graph on {batch}: it does not require a gradient. Every "
                "parameter is frozen, or the loss was detached or computed under no_grad."
            )
        return list(losses.values())

    def _explain(self, outcomes: dict[str, Outcome], tracer: CutTracer, losses: Any) -> None:
        missed = {name: self._leaves[name] for name, seen in outcomes.items() if not seen.arrivals}
        blamed = tracer.blame(losses, {id(leaf) for leaves in missed.values() for leaf in leaves})
        for name, leaves in missed.items():
            outcome, above = outcomes[name], ancestors(name)[1:]
            outcome.module_ran = above[0] in self._ran
            # No function mode sees into a script, so its having run is all the evidence.
            in_script = any(self._ran.get(module) for module in above)
            outcome.took_part = in_script or not tracer.used.isdisjoint(map(id, leaves))
            outcome.cut = next((blamed[id(leaf)] for leaf in leaves if id(leaf) in blamed), None)


@contextmanager
def _watching(leaf: Tensor, outcome: Outcome) -> Iterator[None]:
    accumulator = torch.autograd.graph.get_gradient_edge(leaf).node  # it lives only while held
    with accumulator.register_prehook(partial(_arrived, outcome)):
        yield


def _arrived(outcome: Outcome, gradients: tuple[Tensor | None, ...]) -> None:
    outcome.arrivals += 1
    if (gradient := gradients[0]) is not None:
        values = gradient.coalesce().values() if gradient.is_sparse else gradient
        outcome.has_gradient = True
        outcome.is_nonzero |= bool(values.any())
