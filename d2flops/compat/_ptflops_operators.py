"""ptflops' `aten` backend: contractions with bias, by the operator that ran them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from d2flops.compat._layers import warn_of_gaps
from d2flops.costs import Cost
from d2flops.recording.entries import Charge, Gap
from d2flops.recording.recorder import Recorder
from d2flops.runtime.call import Call
from d2flops.runtime.guard import borrowed
from d2flops.runtime.operators import Operator


class _ByOperator(Recorder):
    whole_calls = False

    def __init__(
        self, model: nn.Module, ignored: Collection[Any], hooks: Mapping[Any, Any]
    ) -> None:
        super().__init__(model, training=False)
        self._ignored, self._hooks = ignored, hooks
        self.unpriced: dict[str, None] = {}

    def operator(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        entries, start = self.ledger.entries, len(self.ledger.entries)
        result = super().operator(operator, args, kwargs)
        packet = getattr(operator.overload, "overloadpacket", operator.overload)
        macs = sum(e.cost.macs + e.cost.bias for e in entries[start:] if type(e) is Charge)
        is_users = packet in self._ignored or packet in self._hooks
        entries[start:] = [
            entry for entry in entries[start:] if type(entry) is Gap and not is_users
        ]
        if packet in self._ignored:
            macs = 0
        elif packet in self._hooks:
            macs = int(
                self._hooks[packet](args, result if isinstance(result, tuple) else (result,))
            )
        elif not macs:
            self.unpriced[str(packet)] = None
        if macs:
            self.ledger.charge([Cost(str(packet), macs)], None)
        return result


def count(
    model: nn.Module, call: Call, ignored: Collection[Any], hooks: Mapping[Any, Callable[..., int]]
) -> tuple[dict[str, Counter[str]], list[str]]:
    """Counts by operator for "Global" and each child, and the operators that counted nothing."""
    with borrowed(model, training=False):
        recorder = _ByOperator(model, ignored, hooks)
        entries = recorder.record(call)
    warn_of_gaps(entries)
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter, Global=Counter())
    for entry in entries:
        if type(entry) is Charge and entry.cost.macs:
            for name in filter(None, ("Global", entry.module.partition(".")[0])):
                counts[name][entry.cost.operator] += entry.cost.macs + entry.cost.bias
    return counts, list(recorder.unpriced)
