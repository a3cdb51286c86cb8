"""A table of functions by operator name, which a decorator fills."""

from collections.abc import Callable
from typing import Any


class OperatorTable(dict[str, Callable[..., Any]]):
    """Its keys are full names, such as `aten::cat`."""

    def handles(self, names: str, namespace: str = "aten") -> Callable[[Any], Any]:
        """A decorator that enters a function under each of the space-separated `names`."""

        def enter(function: Any) -> Any:
            self.update({f"{namespace}::{name}": function for name in names.split()})
            return function

        return enter
