"""Tracing backward work to the forward call that caused it.

Autograd numbers its nodes in order, so each call owns a range of numbers. A priced call is charged
its formula's gradient cost when the first of its nodes runs, whichever kernels then do the work.
"""

from bisect import bisect_right

from d2flops.costs import Cost
from d2flops.recording.entries import Charge
from d2flops.runtime import private


class NodeOwners:
    def __init__(self) -> None:
        self._starts = [0]
        self._scopes = [("", False)]
        self._owed: dict[int, list[Charge]] = {}

    def scope_changed(self, module: str, value_dependent: bool) -> None:
        self._starts.append(private.next_node_number())
        self._scopes.append((module, value_dependent))

    def owe(self, first_node: int, charges: list[Charge]) -> None:
        """The nodes made since `first_node` belong to one call with these forward charges."""
        gradients = [
            charge._replace(cost=Cost(charge.cost.operator, charge.cost.backward), backward=True)
            for charge in charges
            if charge.cost.backward
        ]
        self._owed.update(dict.fromkeys(range(first_node, private.next_node_number()), gradients))

    def running_is_priced(self) -> bool:
        return private.running_node_number() in self._owed

    def collect(self) -> list[Charge]:
        """What the running node's call owes, the first time that it is asked."""
        node = private.running_node_number()
        owed = [] if node is None else self._owed.get(node, [])
        charges = owed.copy()
        owed.clear()
        return charges

    def running_scope(self) -> tuple[str, bool]:
        """The module that made the running node, and whether the pixels had decided by then."""
        return self._scopes[bisect_right(self._starts, private.running_node_number() or 0) - 1]
