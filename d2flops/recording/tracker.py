"""One run of a model: hands each call to the objects that carry it out, price it and check it."""

import threading
from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from d2flops.costs import Formula
from d2flops.errors import InputError
from d2flops.guard.gradients import differentiable_results
from d2flops.guard.interception import intercept_functions, takes_context
from d2flops.guard.snapshot import Snapshot
from d2flops.recording.backward import Backward
from d2flops.recording.calls import Scope
from d2flops.recording.event_log import EventLog
from d2flops.recording.events import Decided, Mergeable
from d2flops.recording.executor import Measured
from d2flops.recording.function_mode import FunctionMode, OperatorMode
from d2flops.recording.mergeable import MergeableBranches
from d2flops.recording.outputs import Outputs
from d2flops.recording.pricing import Pricing
from d2flops.recording.sizes import Landmarks
from d2flops.recording.taint.weight_storages import WeightStorages
from d2flops.recording.taint.weights import WeightValues
from d2flops.recording.uncounted.hand_written import HandWrittenProducts
from d2flops.recording.uncounted.hidden_work import HiddenWork, operators_hidden_in
from d2flops.torch_utils import private, rules
from d2flops.torch_utils.call import Call
from d2flops.torch_utils.objects import memory_of
from d2flops.torch_utils.operators import Operator, flat_tensors


class Observer:
    """Lets `compat/` count by another tool's rules. This base class changes nothing."""

    #: Price `linear`, `einsum` and the like as written, and not as the kernels behind them.
    whole_calls = True

    def around_module(self, scope: Scope, run: Callable[[], Any], event_log: EventLog) -> Any:
        return run()

    def after_kernel(
        self,
        operator: Operator,
        args: Any,
        result: Any,
        event_log: EventLog,
        start: int,
        module: str,
    ) -> None:
        """The kernel ran in `module`, and its entries are those from `start` on."""


class OpTracker:
    """Listens to one call of a model, and to its backward pass if there is one."""

    def __init__(
        self,
        execution: Measured,
        training: bool,
        snapshot: Snapshot,
        weights: WeightStorages,
        box_heads: Collection[str],
        observer: Observer | None,
        lists_outputs: bool,
    ) -> None:
        self._execution, self._event_log = execution, execution.event_log
        self._snapshot, self._weights, self._observer = snapshot, weights, observer
        self._whole_calls = observer is None or observer.whole_calls
        self._thread = threading.get_ident()
        self._scopes, self._decisions = execution.scopes, execution.decisions
        self._backward = Backward() if training else None
        self._pricing = Pricing(self._event_log, self._scopes, self._decisions, self._backward)
        self._hidden_work = HiddenWork(self._event_log, self._scopes, weights)
        self._weight_values = WeightValues(self._event_log, execution.taints, weights)
        self._products = HandWrittenProducts(execution.taints, self._weight_values)
        self._branches = None if training else MergeableBranches(execution.taints)
        self._landmarks = Landmarks(execution, box_heads)
        self._outputs = Outputs() if lists_outputs else None

    def call(self, model: nn.Module, call: Call, is_on_cpu: bool) -> None:
        with (
            intercept_functions(self._autograd_forward, self._autograd_backward),
            FunctionMode(self, self._execution, self._whole_calls, is_on_cpu),
            OperatorMode(self),
        ):
            output = model(*call.args, **call.kwargs)
            if self._backward:
                self._back_propagate(output, self._backward)
        if self._decisions.decided:
            self._event_log.add(Decided())
        if self._outputs:
            self._event_log.add(self._outputs.event())

    def _back_propagate(self, output: Any, backward: Backward) -> None:
        results = differentiable_results(output)
        if not results:
            raise InputError(
                "`training=True` needs a backward pass, but no output of the model requires a "
                "gradient. Unfreeze a parameter, and pass the targets that its loss needs."
            )
        seeds = [self._execution.seed_gradient(result) for result in results]
        backward.has_started = True
        private.run_backward(results, seeds)

    # ---- modules

    def module(self, name: str, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            self._hidden_work.saw_other_thread(name, module)
            return forward(*args, **kwargs)
        scope = Scope(name, module, args, kwargs)
        is_forward = not self._pricing.in_backward
        if is_forward:
            self._landmarks.entered(scope)
        self._scopes.enter(scope)
        self._pricing.scope_changed()
        try:
            if self._observer is not None:
                run = partial(self._price_module, scope, forward)
                return self._observer.around_module(scope, run, self._event_log)
            result = self._price_module(scope, forward)
            if self._outputs and is_forward:
                self._outputs.saw(name, result)
            return result
        finally:
            if is_forward:
                self._landmarks.left()
            self._scopes.leave()
            self._pricing.scope_changed()

    def _price_module(self, scope: Scope, forward: Any) -> Any:
        module, run = scope.module, partial(forward, *scope.args, **scope.kwargs)
        if (formula := rules.rule_for_class(type(module))) is not None:
            inputs = rules.in_signature_order(forward, scope.args, scope.kwargs)
            self._decisions.handed_over(inputs)
            with self._hidden_work.priced_call(inputs):
                result = self._pricing.charge_as_one_call(formula, inputs, run, module)
            self._execution.inherit(result, inputs)
            return result
        if isinstance(module, torch.jit.ScriptModule):
            self._decisions.handed_over((scope.args, scope.kwargs))
            for operator in operators_hidden_in(module):
                self._pricing.report_gap(operator)
            # Function modes do not see into a script, so its operators must reach us whole.
            with nullcontext() if torch.is_grad_enabled() else private.unlowered():
                return run()
        result, hid_work = self._hidden_work.run_module(scope, run)
        if hid_work:
            self._pricing.report_gap(type(module).__name__)
            self._execution.inherit(result, (scope.args, scope.kwargs))
        return result

    # ---- operators

    def kernel(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        if operator.may_write:
            for tensor in operator.at_risk(args, kwargs):
                self._snapshot.before_write(tensor)
            if operator.is_view:
                return operator.overload(*args, **kwargs)
        start = len(self._event_log) if self._observer else 0
        tensors = flat_tensors((*args, *kwargs.values()) if kwargs else args)
        keys = [id(memory_of(tensor)) for tensor in tensors]
        if self._decisions.selections.has_any(keys):  # from a script or an extension
            self._decisions.decided = True
        result = self._execution.run(operator, args, kwargs, tensors, keys)
        self._execution.infinities.saw_kernel(operator, args, keys, result)
        self._hidden_work.saw_kernel(operator, args, kwargs, tensors, keys, result)
        if (scope := self._scopes.innermost) is not None:
            self._inspect(operator, args, tensors, keys, result, scope)
        if self._backward:
            self._pricing.charge_gradients()
        if operator.formula is not None or not operator.is_free:
            inputs, owner = operator.bind(args, kwargs), self._scripted_owner(tensors)
            self._pricing.charge_kernel(operator.name, operator.formula, inputs, result, owner)
        if self._observer:
            module = scope.name if scope else ""
            self._observer.after_kernel(operator, args, result, self._event_log, start, module)
        return result

    def _inspect(
        self,
        operator: Operator,
        args: Any,
        tensors: list[torch.Tensor],
        keys: list[int],
        result: Any,
        scope: Scope,
    ) -> None:
        """Show a module's kernel to the objects that only watch."""
        self._landmarks.saw_kernel(operator, result)
        if self._products.is_completed_by(operator, keys, result, scope.name):
            self._pricing.report_gap(type(scope.module).__name__)
        if self._branches and self._branches.are_summed_by(operator, args, tensors, keys, result):
            self._event_log.add(Mergeable(scope.name))
        if self._weight_values.are_among(keys):
            self._weight_values.saw_kernel(operator, tensors, keys, result)
            self._products.saw_weights(operator, tensors, result, scope.name)

    def whole_operator(
        self, operator: Operator, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        formula = operator.formula if self._whole_calls and not private.under_vmap() else None
        if operator.is_composite and not operator.name.startswith("aten::"):
            formula = formula or ((lambda _: ()) if operator.is_free else None)
            return self._foreign(operator.name, formula, operator.bind(args, kwargs), run)
        if formula is None:
            return run()
        inputs, owner = operator.bind(args, kwargs), self._scripted_owner(flat_tensors(args))
        start = len(self._event_log)
        result = self._pricing.charge_as_one_call(formula, inputs, run, owner=owner)
        # A distance other than the Euclidean is free between boxes, but to weights it is a layer.
        if operator.name == "aten::cdist" and not self._event_log.has_work_since(start):
            if any(map(self._weight_values.is_from_a_matrix, flat_tensors(inputs))):
                self._pricing.report_gap(operator.name)
        return result

    def exported(self, tensor: torch.Tensor, as_list: bool) -> None:
        if as_list:
            self._weight_values.saw_export(tensor)
        self._hidden_work.saw_export(tensor, self._weight_values.are_in(tensor))

    def _scripted_owner(self, operands: list[torch.Tensor]) -> str:
        """Calls within a scripted module are invisible, so the weight tells whose work it is."""
        scope = self._scopes.innermost
        if scope is None or not isinstance(scope.module, torch.jit.ScriptModule):
            return ""
        inside = f"{scope.name}." if scope.name else ""
        owners = (self._weights.owners.get(id(memory_of(tensor)), "") for tensor in operands)
        return next((owner for owner in owners if owner and owner.startswith(inside)), "")

    # ---- autograd functions and extensions

    def _autograd_forward(self, cls: Any, forward: Callable[..., Any], args: Any) -> Any:
        inputs = rules.in_signature_order(cls.forward, args, {})[takes_context(cls) :]
        name, formula = rules.function_name(cls), rules.function_formula(cls)
        context = args[0] if takes_context(cls) else None
        return self._foreign(name, formula, inputs, partial(forward, *args), context)

    def _autograd_backward(self, cls: type, backward: Callable[..., Any], args: Any) -> Any:
        self._pricing.charge_gradients()
        name = rules.function_name(cls)
        run = partial(self._execution.run_foreign_backward, name, partial(backward, *args), args[0])
        if rules.function_formula(cls) is not None:
            return run()
        result, hid_work = self._hidden_work.run_backward(run)
        if hid_work:
            self._pricing.report_gap(cls.__name__)
        return result

    def _foreign(
        self,
        name: str,
        formula: Formula | None,
        inputs: list[Any],
        run: Callable[[], Any],
        context: Any = None,
    ) -> Any:
        """Run code that may compute through raw pointers, which no mode sees."""
        self._decisions.handed_over(inputs)
        run = partial(self._execution.run_foreign, name, run, inputs, context)
        if formula is not None:
            is_function = name.startswith("autograd::")
            with self._hidden_work.priced_call(inputs):
                result = self._pricing.charge_as_one_call(
                    formula, inputs, run, has_node=is_function
                )
            self._execution.inherit(result, inputs)
            return result
        result, hid_work = self._hidden_work.run_function(inputs, run)
        if hid_work:
            self._pricing.report_gap(name.removeprefix("autograd::"))
            self._execution.inherit(result, inputs)
        return result
