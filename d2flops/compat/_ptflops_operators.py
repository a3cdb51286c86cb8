"""ptflops' `aten` backend: contractions with bias, by the operator that ran them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from d2flops.compat._layers import observe
from d2flops.costs import Cost, CountedOp
from d2flops.recording.event_log import EventLog
from d2flops.recording.events import UncountedOp
from d2flops.recording.tracker import Observer
from d2flops.torch_utils.call import Call
from d2flops.torch_utils.operators import Operator


class _ByOperator(Observer):
    """Books each kernel again under its own name, by the user's hook if there is one."""

    whole_calls = False

    def __init__(self, ignored: Collection[Any], hooks: Mapping[Any, Any]) -> None:
        self._ignored, self._hooks = ignored, hooks
        self.unpriced: dict[str, None] = {}

    def after_kernel(
        self,
        operator: Operator,
        args: Any,
        result: Any,
        event_log: EventLog,
        start: int,
        module: str,
    ) -> None:
        packet = getattr(operator.overload, "overloadpacket", operator.overload)
        is_users = packet in self._ignored or packet in self._hooks
        taken = event_log.take_back(start, lambda event: is_users or type(event) is not UncountedOp)
        macs = sum(event.cost.macs + event.cost.bias for event in taken if type(event) is CountedOp)
        if packet in self._ignored:
            macs = 0
        elif packet in self._hooks:
            macs = int(
                self._hooks[packet](args, result if isinstance(result, tuple) else (result,))
            )
        elif not macs:
            self.unpriced[str(packet)] = None
        if macs:
            event_log.add(CountedOp(module, Cost(str(packet), macs)))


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
