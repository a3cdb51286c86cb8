"""`diagnose_parameters` and detectron2's `find_unused_parameters`."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from d2flops.analysis.cost import require_stream
from d2flops.analysis.unused.findings import History, findings
from d2flops.analysis.unused.probe import Probe
from d2flops.errors import InputError
from d2flops.reports import ParameterDiagnosis
from d2flops.results.diagnosis_data import DiagnosisData
from d2flops.runtime import private
from d2flops.runtime.call import as_call, require_module
from d2flops.runtime.guard import borrowed
from d2flops.runtime.wrappers import unwrapped


def diagnose_parameters(
    model: nn.Module, batches: Iterable[Any], *, loss: Callable[[Any], Any] | None = None
) -> ParameterDiagnosis:
    """Run forward and backward on each of `batches`, and say which parameters do not train.

    Each batch is what `analyze` takes as `inputs`. The model returns a scalar, a dict of losses
    or an object with `.loss`; otherwise `loss(output)` must give one of these. Nothing is changed
    and no collective starts, so it may be called on one rank in the middle of training.
    """
    return ParameterDiagnosis(diagnose(model, batches, loss))


def diagnose(
    model: nn.Module, batches: Iterable[Any], loss: Callable[[Any], Any] | None
) -> DiagnosisData:
    require_stream(batches, "batches")
    histories: defaultdict[str, History] = defaultdict(History)
    count = 0
    with borrowed(model, training=True):
        probe = Probe(model, loss)
        for count, batch in enumerate(batches, start=1):
            for name, outcome in probe.step(as_call(batch), f"batch {count - 1}").items():
                histories[name].add(count - 1, outcome)
    if not count:
        raise InputError("`batches` is empty. Pass at least one batch.")
    names, order = [name for name, _ in model.named_parameters()], ddp_order(model)
    return DiagnosisData(count, names, order, findings(names, histories, count, order), {}, [], {})


def ddp_order(model: nn.Module) -> list[str]:
    """The parameters that DDP synchronises, as its error messages number them."""
    inner = unwrapped(model)
    skipped = private.ignored_by_ddp(inner)
    ignored = {id(weight) for name, weight in inner.named_parameters() if name in skipped}
    return [n for n, w in model.named_parameters() if w.requires_grad and id(w) not in ignored]


def find_unused_parameters(model: nn.Module, inputs: Any) -> list[str]:
    """The parameters that get no gradient from one batch, frozen ones included.

    The model must be in training mode, and return a loss or a dict of losses.
    `diagnose_parameters` looks at many batches, and gives reasons.
    """
    require_module(model)
    if not model.training:
        raise InputError("The model must be in training mode. Call model.train() first.")
    with borrowed(model, training=None):
        outcomes = Probe(model, None).step(as_call(inputs), "this batch", require_finite=False)
    used = {name for name, outcome in outcomes.items() if outcome.has_gradient}
    return [name for name, _ in model.named_parameters() if name not in used]
