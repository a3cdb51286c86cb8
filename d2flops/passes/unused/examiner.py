"""Running training steps on a model, to learn which of its parameters they reach."""

from collections import defaultdict
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from d2flops.errors import InputError
from d2flops.passes.unused.findings import History, findings
from d2flops.passes.unused.probe import Probe
from d2flops.results.diagnosis_data import DiagnosisData
from d2flops.torch_utils import private
from d2flops.torch_utils.call import as_call
from d2flops.torch_utils.wrappers import unwrapped, wrappers_of


class Examiner:
    """Runs one step for each batch, and then says what it found. `probe` is on the same model."""

    def __init__(self, model: nn.Module, probe: Probe) -> None:
        self._model, self._probe = model, probe
        self._histories: defaultdict[str, History] = defaultdict(History)
        #: How many steps ran to their end.
        self.batches = 0

    def step(self, batch: Any) -> None:
        """A step that raises leaves no trace."""
        for name, outcome in self._probe.step(as_call(batch), f"batch {self.batches}").items():
            self._histories[name].add(self.batches, outcome)
        self.batches += 1

    def diagnosis(self) -> DiagnosisData:
        if not self.batches:
            raise InputError("`batches` is empty. Pass at least one batch.")
        names, order = [name for name, _ in self._model.named_parameters()], ddp_order(self._model)
        found = findings(names, self._histories, self.batches, order)
        return DiagnosisData(self.batches, names, order, found)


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
