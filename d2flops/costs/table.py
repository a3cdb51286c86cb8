"""Tables of functions by operator name, and the one table of formulas."""

from collections.abc import Callable, Iterable
from typing import Any

from d2flops.costs.record import Cost, Record, Shape

Formula = Callable[[Record], Iterable[Cost]]


class OperatorTable(dict[str, Callable[..., Any]]):
    """Keys are `namespace::name`. Autograd functions go by `autograd::ClassName`."""

    def enter(self, names: str, function: Callable[..., Any], namespace: str = "aten") -> None:
        """Enter `function` under each of the space-separated `names`."""
        for name in names.split():
            self[name if "::" in name else f"{namespace}::{name}"] = function

    def handles(self, names: str, namespace: str = "aten") -> Callable[[Any], Any]:
        """`enter` as a decorator."""

        def decorate(function: Any) -> Any:
            self.enter(names, function, namespace)
            return function

        return decorate


def _is_complex(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_complex, value))
    return isinstance(value, Shape) and value.is_complex


class _Formulas(OperatorTable):
    """Wraps each formula that is entered, so that a complex multiply-add counts as four."""

    def enter(self, names: str, function: Formula, namespace: str = "aten") -> None:
        def price(call: Record) -> Iterable[Cost]:
            costs = function(call)
            if not any(map(_is_complex, call.inputs)):
                return costs
            return [cost._replace(macs=4 * cost.macs, backward=4 * cost.backward) for cost in costs]

        super().enter(names, price, namespace)


FORMULAS = _Formulas()
register, formula = FORMULAS.enter, FORMULAS.handles
