"""Turning calls into charges, each booked to the module that made the call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from d2flops.costs import Cost, CountedOp, Formula
from d2flops.recording.backward import Backward, Place
from d2flops.recording.calls import Scopes
from d2flops.recording.event_log import EventLog
from d2flops.recording.events import UncountedOp
from d2flops.recording.taint.decisions import Decisions
from d2flops.torch_utils import private
from d2flops.torch_utils.operators import price


class Pricing:
    """Writes a run's charges and gaps into its ledger. `backward` is None for inference."""

    def __init__(
        self, event_log: EventLog, scopes: Scopes, decisions: Decisions, backward: Backward | None
    ) -> None:
        self._event_log, self._scopes = event_log, scopes
        self._decisions, self._backward = decisions, backward

    @property
    def in_backward(self) -> bool:
        """Whether the forward pass has ended."""
        return self._backward is not None and self._backward.has_started

    def scope_changed(self) -> None:
        if self._backward:
            self._backward.moved_to(self.place())

    def place(self) -> Place:
        """Where the running work belongs."""
        place = Place("", self._decisions.decided)
        if self._backward and self._backward.has_started:
            place = self._backward.place_of_running_node()
        scope = self._scopes.innermost
        return place if scope is None else Place(scope.name, place.value_dependent)

    def _computing_gradients(self) -> Backward | None:
        """None in the forward pass, and while the backward pass recomputes a checkpoint."""
        if self.in_backward and self._scopes.innermost is None and not torch.is_grad_enabled():
            return self._backward
        return None

    @property
    def is_computing_gradients(self) -> bool:
        """Whether the backward pass is running, and not recomputing a checkpoint."""
        return self._computing_gradients() is not None

    def _is_covered_by_a_formula(self) -> bool:
        backward = self._computing_gradients()
        return backward is not None and backward.running_node_is_priced()

    def charge_gradients(self) -> None:
        """If the running autograd node is the first of its call to run, charge the call."""
        if backward := self._computing_gradients():
            self._event_log.add(*backward.take_gradient_charges())

    def charge_kernel(
        self, name: str, formula: Formula | None, inputs: Sequence[Any], result: Any, owner: str
    ) -> None:
        """Book a kernel that has run. Without a price it is a gap."""
        costs = price(formula, inputs, result) if formula else None
        if costs is None:
            self.report_gap(name)
            return
        has_node = torch.is_grad_enabled() and any(cost.backward for cost in costs)
        self._charge(costs, private.next_node_number() - 1 if has_node else None, owner)

    def charge_as_one_call(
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
        self.charge_gradients()
        start, first_node = len(self._event_log), private.next_node_number() - has_node
        result = run()
        costs = price(formula, inputs, result, module)
        if costs is not None:
            self._event_log.take_back(start, lambda event: type(event) in (CountedOp, UncountedOp))
            self._charge(costs, first_node, owner)
        return result

    def _charge(self, costs: Sequence[Cost], first_node: int | None, owner: str) -> None:
        """`first_node` is the number of the call's first autograd node, if it made any.

        `owner`, unless it is empty, is charged in place of the running module.
        """
        if self._is_covered_by_a_formula():
            return
        (module, dependent), in_backward = self.place(), self.in_backward
        if in_backward:
            costs = [cost._replace(activations=0) for cost in costs]
        charges = [CountedOp(owner or module, cost, in_backward, dependent) for cost in costs]
        self._event_log.add(*charges)
        if self._backward and first_node is not None:
            self._backward.expect_gradients(first_node, charges)

    def report_gap(self, operator: str) -> None:
        if not self._is_covered_by_a_formula():
            self._event_log.add(UncountedOp(self.place().module, operator))
