"""Tracing backward work to the forward call that caused it.

Autograd numbers its nodes in the order that it makes them, so each forward call owns a range of
numbers. A call's formula also gives the cost of its gradients. That cost is charged when the first
of the call's nodes runs, whichever kernels then do the work.
"""

from bisect import bisect_right
from typing import NamedTuple

from d2flops.costs import Cost, CountedOp
from d2flops.torch_utils import private


class Place(NamedTuple):
    """Where in a run some work happens."""

    module: str
    value_dependent: bool


class Backward:
    """Knows which forward call made each autograd node, and what its gradients cost."""

    def __init__(self) -> None:
        #: The forward pass has ended.
        self.has_started = False
        # The nodes from `_first_nodes[i]` up to the next entry were made at `_places[i]`.
        self._first_nodes = [0]
        self._places = [Place("", False)]
        self._gradient_charges: dict[int, list[CountedOp]] = {}

    def moved_to(self, place: Place) -> None:
        """The nodes made from now on belong to this place."""
        self._first_nodes.append(private.next_node_number())
        self._places.append(place)

    def expect_gradients(self, first_node: int, charges: list[CountedOp]) -> None:
        """The nodes made since `first_node` belong to one call with these forward charges."""
        gradients = [
            charge._replace(cost=Cost(charge.cost.operator, charge.cost.backward), backward=True)
            for charge in charges
            if charge.cost.backward
        ]
        nodes = range(first_node, private.next_node_number())
        self._gradient_charges.update(dict.fromkeys(nodes, gradients))

    def running_node_is_priced(self) -> bool:
        """Whether a formula covers the running node, so that its kernels must not be charged."""
        return private.running_node_number() in self._gradient_charges

    def take_gradient_charges(self) -> list[CountedOp]:
        """The gradients' cost for the call that made the running node, the first time only."""
        node = private.running_node_number()
        shared = [] if node is None else self._gradient_charges.get(node, [])
        charges = shared.copy()
        shared.clear()  # the call's other nodes hold the same list
        return charges

    def place_of_running_node(self) -> Place:
        node = private.running_node_number() or 0
        return self._places[bisect_right(self._first_nodes, node) - 1]
