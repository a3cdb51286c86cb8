"""Prices finished calls with their formulas, and logs each cost under the module that made it.

A formula also gives the cost of the call's gradients. Autograd numbers its nodes in the order that
it makes them, so each forward call owns a range of numbers. The gradients' cost is logged when the
first of those nodes runs, whichever kernels then do the work.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from d2flops.costs import Cost, CountedOp, Formula
from d2flops.recording.calls import KernelCall
from d2flops.recording.events import UncountedOp
from d2flops.recording.executor import Executor
from d2flops.torch_utils import private
from d2flops.torch_utils.operators import price


class Place(NamedTuple):
    """The module that some work belongs to, and whether the pixels had decided anything by then."""

    module: str
    value_dependent: bool


class Pricing:
    """Logs one run's counted and uncounted operators.

    Where a method is given an `owner`, the cost goes to that module and not to the running one.
    """

    def __init__(self, executor: Executor, training: bool) -> None:
        self._log, self._modules = executor.log, executor.modules
        self._decisions, self._training = executor.decisions, training
        #: Whether the forward pass has ended. The tracker sets it.
        self.in_backward = False
        # The nodes from `_first_nodes[i]` up to `_first_nodes[i + 1]` were made at `_places[i]`.
        self._first_nodes, self._places = [0], [Place("", False)]
        # By node number. The nodes of one call share a list, which is emptied once it is logged.
        self._gradients: dict[int | None, list[CountedOp]] = {}

    def module_changed(self) -> None:
        """Note that the autograd nodes made from now on belong to another module."""
        if self._training:
            self._places.append(self.place())
            self._first_nodes.append(private.next_node_number())

    def place(self) -> Place:
        """Where the running work belongs. A gradient belongs where its forward call did."""
        module, dependent = "", self._decisions.decided
        if self.in_backward:
            node = private.running_node_number() or 0
            module, dependent = self._places[bisect_right(self._first_nodes, node) - 1]
        return Place(self._modules[-1].name if self._modules else module, dependent)

    @property
    def is_computing_gradients(self) -> bool:
        """Whether the backward pass is running, and not recomputing a checkpoint."""
        return self.in_backward and not self._modules and not torch.is_grad_enabled()

    def _is_already_counted(self) -> bool:
        """Whether the running kernels compute gradients that a formula has priced."""
        return self.is_computing_gradients and private.running_node_number() in self._gradients

    def count_gradients(self) -> None:
        """Log the cost of a forward call's gradients, if this is the first of its nodes to run."""
        if self.is_computing_gradients:
            gradients = self._gradients.get(private.running_node_number(), [])
            self._log.add(*gradients)
            gradients.clear()

    def count_kernel(self, kernel: KernelCall, result: Any, owner: str) -> None:
        """Log the cost of a kernel that has run, or that it has no price."""
        formula = kernel.operator.formula
        costs = price(formula, kernel.bound(), result) if formula else None
        if costs is None:
            self.log_uncounted(kernel.operator.name)
            return
        has_node = torch.is_grad_enabled() and any(cost.backward for cost in costs)
        self._log_costs(costs, private.next_node_number() - 1 if has_node else None, owner)

    def count_as_one_call(
        self,
        formula: Formula,
        inputs: Sequence[Any],
        run: Callable[[], Any],
        module: nn.Module | None = None,
        has_node: bool = False,
        owner: str = "",
    ) -> Any:
        """Return `run()`, and log the formula's cost in place of whatever was logged inside it.

        `has_node` says that autograd has already made the call's node.
        """
        self.count_gradients()
        start, first_node = len(self._log), private.next_node_number() - int(has_node)
        result = run()
        costs = price(formula, inputs, result, module)
        if costs is not None:
            self._log.take_back(start, lambda event: type(event) in (CountedOp, UncountedOp))
            self._log_costs(costs, first_node, owner)
        return result

    def _log_costs(self, costs: Sequence[Cost], first_node: int | None, owner: str) -> None:
        """`first_node` is the number of the call's first autograd node, if it made any."""
        if self._is_already_counted():
            return
        module, dependent = self.place()
        if self.in_backward:
            costs = [cost._replace(activations=0) for cost in costs]
        counted = [CountedOp(owner or module, cost, self.in_backward, dependent) for cost in costs]
        self._log.add(*counted)
        if self._training and first_node is not None:
            gradients = [
                op._replace(cost=Cost(op.cost.operator, op.cost.backward), backward=True)
                for op in counted
                if op.cost.backward
            ]
            nodes = range(first_node, private.next_node_number())
            self._gradients.update(dict.fromkeys(nodes, gradients))

    def log_uncounted(self, operator: str) -> None:
        if not self._is_already_counted():
            self._log.add(UncountedOp(self.place().module, operator))
