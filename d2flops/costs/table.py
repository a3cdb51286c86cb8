"""The one table of formulas, keyed by operator name."""

from collections.abc import Callable, Iterable
from typing import Any

from d2flops.costs.record import Cost, Record, Shape

Formula = Callable[[Record], Iterable[Cost]]

#: Keys are `namespace::name`. Autograd functions go by `autograd::ClassName`.
FORMULAS: dict[str, Formula] = {}


def _is_complex(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_complex, value))
    return isinstance(value, Shape) and value.is_complex


def _for_complex_too(function: Formula) -> Formula:
    """Wrap a formula so that a complex multiply-add counts as four real ones."""

    def price(call: Record) -> Iterable[Cost]:
        if not any(map(_is_complex, call.inputs)):
            return function(call)
        return [
            cost._replace(macs=4 * cost.macs, backward=4 * cost.backward) for cost in function(call)
        ]

    return price


def register(names: str, function: Formula, namespace: str = "aten") -> None:
    """Price each of the space-separated `names` with `function`."""
    for name in names.split():
        FORMULAS[name if "::" in name else f"{namespace}::{name}"] = _for_complex_too(function)


def formula(names: str, namespace: str = "aten") -> Callable[[Formula], Formula]:
    """`register` as a decorator."""

    def decorate(function: Formula) -> Formula:
        register(names, function, namespace)
        return function

    return decorate
