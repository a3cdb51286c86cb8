"""The one table of formulas, keyed by operator name."""

from collections.abc import Callable, Iterable

from d2flops.costs.record import Cost, Record

Formula = Callable[[Record], Iterable[Cost]]

#: Keys are `namespace::name`. Autograd functions go by `autograd::ClassName`.
FORMULAS: dict[str, Formula] = {}


def register(names: str, function: Formula, namespace: str = "aten") -> None:
    """Price each of the space-separated `names` with `function`."""
    for name in names.split():
        FORMULAS[name if "::" in name else f"{namespace}::{name}"] = function


def formula(names: str, namespace: str = "aten") -> Callable[[Formula], Formula]:
    """`register` as a decorator."""

    def decorate(function: Formula) -> Formula:
        register(names, function, namespace)
        return function

    return decorate
