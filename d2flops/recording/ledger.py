"""The books of one run: which module is running, and what has been charged to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from d2flops.costs import Cost, Formula
from d2flops.recording.backward import NodeOwners
from d2flops.recording.entries import Charge, Gap, InputSize
from d2flops.recording.measured import Measured
from d2flops.runtime import private
from d2flops.runtime.operators import flat_tensors, price


@dataclass(slots=True)
class Scope:
    name: str
    module: nn.Module
    args: Any
    #: It handed a weight matrix to NumPy or to raw-pointer code.
    exported_weight: bool = False


class Ledger:
    def __init__(self, execution: Measured, training: bool) -> None:
        self.entries = execution.entries
        self.scopes: list[Scope] = []
        self.in_backward = False
        self.saw_input = False
        self._execution = execution
        self._nodes = NodeOwners() if training else None

    def enter(self, scope: Scope) -> None:
        self.scopes.append(scope)
        if self._nodes:
            self._nodes.scope_changed(*self._position())

    def leave(self) -> None:
        self.scopes.pop()
        if self._nodes:
            self._nodes.scope_changed(*self._position())

    def _position(self) -> tuple[str, bool]:
        module, dependent = "", self._execution.decided
        if self._nodes and self.in_backward:
            module, dependent = self._nodes.running_scope()
        return (self.scopes[-1].name if self.scopes else module), dependent

    def _differentiating(self) -> bool:
        """In the backward pass, and not recomputing a checkpoint."""
        return self.in_backward and not self.scopes and not torch.is_grad_enabled()

    def _already_priced(self) -> bool:
        return bool(self._nodes and self._differentiating() and self._nodes.running_is_priced())

    def settle_running_node(self) -> None:
        if self._nodes and self._differentiating():
            self.entries += self._nodes.collect()

    def charge(self, costs: Sequence[Cost], first_node: int | None, owner: str = "") -> None:
        """Book a call. If it made autograd nodes, the first has the number `first_node`."""
        if self._already_priced():
            return
        module, dependent = self._position()
        if self.in_backward:
            costs = [cost._replace(activations=0) for cost in costs]
        charges = [Charge(owner or module, cost, self.in_backward, dependent) for cost in costs]
        self.entries += charges
        if self._nodes and first_node is not None:
            self._nodes.owe(first_node, charges)
        if not self.saw_input and any(cost.macs for cost in costs):
            self.saw_input = True
            images = (t for s in reversed(self.scopes) for t in flat_tensors(s.args) if t.ndim == 4)
            if (image := next(images, None)) is not None and not image.is_nested:
                self.entries.append(InputSize(*image.shape[2:]))

    def report_gap(self, operator: str) -> None:
        if not self._already_priced():
            self.entries.append(Gap(self._position()[0], operator))

    def as_one_call(
        self,
        formula: Formula,
        inputs: Sequence[Any],
        run: Callable[[], Any],
        module: nn.Module | None = None,
        has_node: bool = False,
        owner: str = "",
    ) -> Any:
        """Run something, then put one price in place of whatever ran inside it.

        `has_node` says that autograd has already made the call's node.
        """
        self.settle_running_node()
        start, first_node = len(self.entries), private.next_node_number() - has_node
        result = run()
        costs = price(formula, inputs, result, module)
        if costs is not None:
            self.entries[start:] = [e for e in self.entries[start:] if type(e) not in (Charge, Gap)]
            self.charge(costs, first_node, owner)
        return result
