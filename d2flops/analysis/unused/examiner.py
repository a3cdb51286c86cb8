"""Running training steps on a model, to learn which of its parameters they reach."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from d2flops.analysis.unused.findings import History, findings
from d2flops.analysis.unused.probe import Probe
from d2flops.errors import InputError
from d2flops.results.diagnosis_data import DiagnosisData
from d2flops.runtime import private
from d2flops.runtime.call import as_call
from d2flops.runtime.wrappers import unwrapped, wrappers_of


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
    ddp = next((m for m in wrappers_of(model) if isinstance(m, DistributedDataParallel)), None)
    inner = unwrapped(model) if ddp is None else ddp.module
    ignored = private.ignored_by_ddp(inner) if ddp is None else ddp.parameters_to_ignore
    first_names = {id(weight): name for name, weight in model.named_parameters()}
    # DDP puts a dot even before a top-level parameter's name, so it does not ignore "scale".
    synchronised = (
        first_names[id(weight)]
        for owner, module in inner.named_modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.requires_grad and f"{owner}.{name}" not in ignored
    )
    return list(dict.fromkeys(synchronised))
