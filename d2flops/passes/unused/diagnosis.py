"""`diagnose_parameters`, `d2flops unused` and detectron2's `find_unused_parameters`."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TextIO

import torch
from torch import nn

from d2flops.errors import InputError
from d2flops.families.importing.stubs import stubbed
from d2flops.families.registry import isolated_libraries
from d2flops.guard.gradients import losses_in
from d2flops.guard.model_guard import guarded
from d2flops.guard.randomness import same_randomness_after, seed_everything
from d2flops.guard.train_mode import notes_on_skipped_methods
from d2flops.parallel.distributed import World
from d2flops.passes.borrowing import probe_for
from d2flops.passes.cost.notes import input_notes
from d2flops.passes.own_inputs import require_stream
from d2flops.passes.unused.examiner import Examiner, ddp_order
from d2flops.passes.unused.probe import Probe
from d2flops.passes.unused.unused_pass import Batches
from d2flops.planning.plan import Plan, planned
from d2flops.planning.subjects import load_subject
from d2flops.reports import ParameterDiagnosis
from d2flops.results.diagnosis_data import DiagnosisData, names_at
from d2flops.results.notes import BatchSource, NoLoss, Note
from d2flops.settings import Model, PathName, Settings, as_model
from d2flops.torch_utils.call import as_call, require_module
from d2flops.torch_utils.devices import DeviceChoice
from d2flops.torch_utils.objects import tensors_in

Loss = Callable[[Any], Any]

_DEFAULT_IMAGES = 8
_MOST_NAMED_BATCHES = 20


def diagnose_parameters(
    model: PathName | Model | nn.Module,
    batches: Iterable[Any] | PathName | None = None,
    *,
    loss: Loss | None = None,
    data: PathName | None = None,
    images: PathName | None = None,
    shape: tuple[int, int] | None = None,
    num_inputs: int | None = _DEFAULT_IMAGES,
    skip_unreadable: bool = False,
    device: str | torch.device | None = None,
    seed: int | None = None,
    prompt: str | Sequence[str] | None = None,
) -> ParameterDiagnosis:
    """Run forward and backward passes, and say which parameters do not train.

    `model` is what `count` takes. Each of `batches` is what `analyze` takes as `inputs`. Without
    them, batches are made from `data`, as `d2flops unused` makes them; `count` describes those
    settings. A path in the place of `batches` is taken as `data`.

    The model returns a scalar, a dict of losses or an object with `.loss`; otherwise
    `loss(output)` must give one of these. Nothing is changed and no collective starts, so it may
    be called on one rank in the middle of training.
    """
    if isinstance(batches, str | os.PathLike) and data is None:
        data, batches = batches, None
    settings = Settings.among(locals())
    if batches is None:
        return ParameterDiagnosis(diagnose_on_data(as_model(model), settings, loss))
    if settings != Settings(num_inputs=_DEFAULT_IMAGES, device=device, seed=seed):
        raise InputError(
            "Your `batches` are all run as they are. Leave them out to have batches made from "
            "`data=`, `shape=`, `num_inputs=` and `prompt=`."
        )
    return ParameterDiagnosis(_diagnose_on_batches(as_model(model), batches, settings, loss))


def _in_training(settings: Settings) -> Settings:
    return replace(settings, mode="measured", training=True)


@same_randomness_after()
def _diagnose_on_batches(
    model: Model, batches: Any, settings: Settings, loss: Loss | None
) -> DiagnosisData:
    require_stream(batches, "batches")
    if model.mapper is not None or model.loader is not None:
        raise InputError("Your `batches` are run as they are. Leave out `mapper=` and `loader=`.")
    devices = DeviceChoice(settings.device or "cpu")  # the batches are not moved
    with stubbed(model.stubs):
        subject = load_subject(model, _in_training(settings), devices)
        if isinstance(model.source, str):
            subject.move_to(devices.device(is_measured=True))
        if settings.seed is not None:
            seed_everything(settings.seed)
        with probe_for(subject, loss) as probe:
            examiner = Examiner(subject.runnable, probe)
            for batch in batches:
                examiner.step(batch)
            data = examiner.diagnosis()
    data.notes += notes_on_skipped_methods(subject.model, training=True)
    return data


@same_randomness_after()
def diagnose_on_data(
    model: Model,
    settings: Settings,
    loss: Loss | None = None,
    indices: Iterable[int] = (),
    terminal: TextIO | None = None,
) -> DiagnosisData:
    """`indices` are DDP's, to be named in the result. `terminal` is where progress shows."""
    with planned([model], _in_training(settings), World()) as (plan,):
        return _diagnose_plan(plan, loss, indices, terminal)


def _diagnose_plan(
    plan: Plan, loss: Loss | None, indices: Iterable[int], terminal: TextIO | None
) -> DiagnosisData:
    subject = plan.subject
    named_indices = names_at(ddp_order(subject.runnable), indices)
    lacked_a_loss = False

    def loss_or_every_output(output: Any) -> Any:
        nonlocal lacked_a_loss
        if subject.takes_targets or losses_in(output):
            return output
        lacked_a_loss = True
        return [
            t.square().mean() for t in tensors_in(output) if t.is_floating_point() and t.numel()
        ]

    with probe_for(subject, loss or loss_or_every_output, plan.settings.shape) as probe:
        batches = Batches(plan, Examiner(subject.runnable, probe))
        batches.run(terminal)
        data = batches.examiner.diagnosis()
    data.findings += batches.failures
    data.indices, data.method = named_indices, plan.method()
    data.notes = [*batches.notes, *_batch_names(data, batches.names)]
    data.notes += [*([NoLoss()] if lacked_a_loss else []), *input_notes(plan)]
    data.notes += notes_on_skipped_methods(subject.model, training=True)
    return data


def _batch_names(data: DiagnosisData, names: list[tuple[str, bool]]) -> list[Note]:
    """Which images the findings mean, where they give batches by number."""
    some = (finding for finding in data.findings if len(finding.batches) < data.num_batches)
    numbers = sorted({number for finding in some for number in finding.batches})
    return [BatchSource(number, *names[number]) for number in numbers[:_MOST_NAMED_BATCHES]]


def find_unused_parameters(model: nn.Module, inputs: Any) -> list[str]:
    """The parameters that get no gradient from one batch, frozen ones included.

    The model must be in training mode, and return a loss or a dict of losses.
    `diagnose_parameters` looks at many batches, and gives reasons.
    """
    require_module(model)
    if not model.training:
        raise InputError("The model must be in training mode. Call model.train() first.")
    with guarded(model, training=None) as guard:
        probe = Probe(guard, None, isolated_libraries)
        outcomes = probe.step(as_call(inputs), "this batch", require_finite=False)
    used = {name for name, outcome in outcomes.items() if outcome.has_gradient}
    return [name for name, _ in model.named_parameters() if name not in used]
