"""The entry points that look for unused parameters, on a dataset or on the caller's batches."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from d2flops.errors import InputError, converted
from d2flops.families.importing.stubs import stubbed
from d2flops.guard.model_guard import guarded
from d2flops.guard.randomness import same_randomness_after, seed_everything
from d2flops.guard.train_mode import notes_on_skipped_methods
from d2flops.parallel.distributed import World
from d2flops.passes.cost.notes import input_notes
from d2flops.passes.pipeline import run_pass
from d2flops.passes.unused.findings import ddp_order
from d2flops.passes.unused.probe import Probe
from d2flops.passes.unused.unused_pass import UnusedPass
from d2flops.planning.plan import Plan, plan_for_inputs, planned
from d2flops.planning.subjects import load_subject
from d2flops.results.diagnosis_data import DiagnosisData, names_at
from d2flops.results.saved import is_saved_report
from d2flops.settings import INPUT_MAKERS, Model, Settings
from d2flops.torch_utils.call import as_call, require_module
from d2flops.torch_utils.devices import DeviceChoice

Loss = Callable[[Any], Any] | None
_MOST_FROM_A_LOADER = 100  # a training loader never ends


@same_randomness_after()
def diagnose_on_data(
    model: Model,
    settings: Settings,
    loss: Loss,
    indices: Iterable[int] = (),
    world: World | None = None,
) -> DiagnosisData:
    """Diagnose on batches made from the data. `indices` are DDP's, to be named in the result."""
    if is_saved_report(model.source):
        raise InputError("A saved report does not say which parameters train. Name the model.")
    with planned([model], replace(settings, mode="measured", training=True), world) as (plan,):
        if plan.dataset.loader is not None and settings.num_inputs is None:
            plan = plan.with_settings(num_inputs=_MOST_FROM_A_LOADER)
        return _diagnose(plan, loss, indices)


@same_randomness_after()
def diagnose_on_batches(
    model: Model, batches: Any, settings: Settings, loss: Loss
) -> DiagnosisData:
    """Diagnose on all of the caller's own batches, which are neither changed nor moved."""
    if for_data := [name for name in settings.given if name not in ("device", "seed")]:
        raise InputError(
            f"Your `batches` are all run as they are, so `{for_data[0]}=` has no effect. "
            "Leave them out to have batches made from `data=`."
        )
    if makers := [name for name in model.given if name in INPUT_MAKERS]:
        raise InputError(f"Your `batches` are run as they are. Leave out `{makers[0]}=`.")
    settings = replace(settings, mode="measured", training=True, num_inputs=None)
    devices = DeviceChoice(settings.device or "cpu")
    with stubbed(model.stubs):
        subject = load_subject(model, settings, devices)
        if isinstance(model.source, str):
            subject.move_to(devices.device(is_measured=True))
        if settings.seed is not None:
            seed_everything(settings.seed)
        return _diagnose(plan_for_inputs(subject, settings, batches, "batches", as_call), loss)


def _diagnose(plan: Plan, loss: Loss, indices: Iterable[int] = ()) -> DiagnosisData:
    named = names_at(ddp_order(plan.subject.runnable), indices)  # a wrong index fails at once

    def described(data: DiagnosisData) -> DiagnosisData:
        data.indices = named
        data.notes += [] if plan.has_own_inputs else input_notes(plan)
        data.notes += notes_on_skipped_methods(plan.subject.model, training=True)
        return data

    return converted(described, run_pass, UnusedPass(plan, loss))


def find_unused_parameters(model: nn.Module, inputs: Any) -> list[str]:
    """The names of the parameters that get no gradient from one batch, frozen ones included.

    The model must be in training mode, and return a loss or a dict of losses.
    `diagnose_parameters` looks at many batches, and gives reasons.
    """
    require_module(model)
    if not model.training:
        raise InputError("The model must be in training mode. Call model.train() first.")
    with guarded(model, training=None) as guard:
        outcomes = Probe(guard, None).step(as_call(inputs), "this batch", require_finite=False)
    used = {name for name, outcome in outcomes.items() if outcome.has_gradient}
    return [name for name, _ in model.named_parameters() if name not in used]
