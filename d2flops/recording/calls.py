"""Which modules are running."""

from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(slots=True, eq=False)
class Scope:
    """A call of a module that has not returned yet."""

    name: str
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Scopes:
    """The stack of running modules. It is empty in most of a backward pass."""

    def __init__(self) -> None:
        self._stack: list[Scope] = []

    def enter(self, scope: Scope) -> None:
        self._stack.append(scope)

    def leave(self) -> None:
        self._stack.pop()

    @property
    def innermost(self) -> Scope | None:
        """The module whose own code is running."""
        return self._stack[-1] if self._stack else None
