"""ptflops' `aten` backend: contractions with bias, by the operator that ran them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from d2flops.compat._layers import observe
from d2flops.costs import Cost, CountedOp
from d2flops.recording.calls import KernelCall
from d2flops.recording.events import EventLog, UncountedOp
from d2flops.recording.tracker import Observer
from d2flops.torch_utils.call import Call


class _ByOperator(Observer):
    """Logs each kernel's cost under ptflops' name for it, from the user's hook if there is one."""

    whole_calls = False

    def __init__(self, ignored: Collection[Any], hooks: Mapping[Any, Any]) -> None:
        self._ignored, self._hooks = ignored, hooks
        self.unpriced: dict[str, None] = {}

    def after_kernel(
        self, kernel: KernelCall, result: Any, log: EventLog, start: int, module: str
    ) -> None:
        packet = getattr(kernel.operator.overload, "overloadpacket", kernel.operator.overload)
        is_users = packet in self._ignored or packet in self._hooks
        taken = log.take_back(start, lambda event: is_users or type(event) is not UncountedOp)
        macs = sum(event.cost.macs + event.cost.bias for event in taken if type(event) is CountedOp)
        if packet in self._ignored:
            macs = 0
        elif packet in self._hooks:
            outputs = result if isinstance(result, tuple) else (result,)
            macs = int(self._hooks[packet](kernel.args, outputs))
        elif not macs:
            self.unpriced[str(packet)] = None
        if macs:
            log.add(CountedOp(module, Cost(str(packet), macs)))


def count(
    model: nn.Module, call: Call, ignored: Collection[Any], hooks: Mapping[Any, Callable[..., int]]
) -> tuple[dict[str, Counter[str]], list[str]]:
    """Counts by operator for "Global" and each child, and the operators that counted nothing."""
    observer = _ByOperator(ignored, hooks)
    events = observe(model, call, observer)
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter, Global=Counter())
    for event in events:
        if type(event) is CountedOp and event.cost.macs:
            for name in filter(None, ("Global", event.module.partition(".")[0])):
                counts[name][event.cost.operator] += event.cost.macs + event.cost.bias
    return counts, list(observer.unpriced)
