"""Running training steps on a model, to learn which of its parameters they reach."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import nn

from d2flops.analysis.unused.findings import History, findings
from d2flops.analysis.unused.probe import Probe
from d2flops.errors import InputError
from d2flops.results.diagnosis_data import DiagnosisData
from d2flops.runtime import private
from d2flops.runtime.call import as_call
from d2flops.runtime.wrappers import unwrapped


def examine(model: nn.Module, batches: Iterable[Any], probe: Probe) -> DiagnosisData:
    """One step for each batch. `probe` is on the same model."""
    histories: defaultdict[str, History] = defaultdict(History)
    count = 0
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
