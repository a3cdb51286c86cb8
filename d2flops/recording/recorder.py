"""Runs a borrowed model and books every operator, function and module that it calls."""

import re
import threading
from collections.abc import Callable, Sized
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from d2flops.costs import Formula
from d2flops.errors import InputError
from d2flops.recording.bypass import Watches, hidden_operators, is_matrix, own_matrices
from d2flops.recording.entries import BoxCount, Charge, Entry, Gap, is_work
from d2flops.recording.ledger import Ledger, Scope
from d2flops.recording.measured import Measured
from d2flops.recording.modes import FunctionMode, OperatorMode
from d2flops.runtime import private, rules
from d2flops.runtime.call import Call
from d2flops.runtime.gradients import differentiable_results, substitute_parameters
from d2flops.runtime.guard import isolated, unwrapped
from d2flops.runtime.interception import intercept_functions, intercept_modules, takes_context
from d2flops.runtime.objects import memory_of, tensors_in
from d2flops.runtime.operators import Operator, flat_tensors, price
from d2flops.runtime.shared_caches import SharedCaches
from d2flops.runtime.state import Snapshot

_ROI_HEAD = re.compile(r"(.*\.)?roi_heads?\.(box_(head|predictor)(\.\d+)?|(mask|keypoint)_head)")


class Recorder:
    """Measured mode. Make it inside `borrowed`, which undoes what it does to the model."""

    execution_class = Measured
    #: Price `linear`, `einsum` and the like as written, and not as the kernels behind them.
    whole_calls = True

    def __init__(self, model: nn.Module, training: bool) -> None:
        self.model, self.training = model, training
        self.execution = self.execution_class(unwrapped(model))
        self.ledger = Ledger(self.execution, training)
        #: Lines where a made-up value may have changed the count. Only capacity mode has any.
        self.unknown_branches: list[str] = []
        self.operators_run = 0
        self._thread: int | None = None
        self.watches = Watches()
        self._matrices, self._hidden_in = cache(own_matrices), cache(hidden_operators)
        self._roi_heads = {name for name, _ in model.named_modules() if _ROI_HEAD.fullmatch(name)}
        self._weight_owners = {
            id(memory_of(weight)): name.rpartition(".")[0]
            for name, weight in [*model.named_parameters(), *model.named_buffers()]
            if is_matrix(weight)
        }
        if training:
            substitute_parameters(model)
        self.intercept()
        self.snapshot, self.caches = Snapshot(model), SharedCaches(model)

    def intercept(self) -> None:
        intercept_modules(self.model, self._module)

    def is_recording(self) -> bool:
        return self._thread == threading.get_ident()

    def record(self, call: Call, after_forward: Callable[[], None] | None = None) -> list[Entry]:
        """One run. The model is then as before, so that no sample affects another."""
        try:
            with isolated(self.caches), torch.set_grad_enabled(self.training):
                self._run(call)
            if after_forward:
                after_forward()
            return self.execution.entries
        finally:
            self._thread = None
            self.snapshot.restore()
            self.execution.end()

    def _run(self, call: Call) -> None:
        call = self.execution.begin(call)
        self.ledger = Ledger(self.execution, self.training)
        self._thread = threading.get_ident()
        with intercept_functions(self._function, self._function_backward):
            with FunctionMode(self, self.whole_calls), OperatorMode(self):
                output = self.model(*call.args, **call.kwargs)
                if self.training:
                    self._backward(output)

    def _backward(self, output: Any) -> None:
        results = differentiable_results(output)
        if not results:
            raise InputError(
                "training=True needs a backward pass, but no output of the model requires a "
                "gradient. Unfreeze a parameter, and pass the targets that its loss needs."
            )
        seeds = [self.execution.seed_gradient(result) for result in results]
        self.ledger.in_backward = True
        private.run_backward(results, seeds)

    # ---- operators

    def operator(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        """A kernel that the dispatcher is about to run."""
        self.operators_run += 1
        if operator.may_write:
            for tensor in operator.at_risk(args, kwargs):
                self.snapshot.before_write(tensor)
            if operator.is_view:
                return operator.overload(*args, **kwargs)
        tensors = flat_tensors((*args, *kwargs.values()) if kwargs else args)
        keys = [id(memory_of(tensor)) for tensor in tensors]
        result = self.execution.run(operator, args, kwargs, tensors, keys)
        if not self.watches.by_key.keys().isdisjoint(keys):
            self.watches.note(operator, tensors, keys, result)
        if self.ledger.in_backward:
            self.ledger.settle_running_node()
        if operator.formula is not None or not operator.is_free:
            self._book(operator, operator.bind(args, kwargs), result, keys)
        return result

    def _book(self, operator: Operator, inputs: list[Any], result: Any, keys: list[int]) -> None:
        costs = price(operator.formula, inputs, result) if operator.formula else None
        if costs is None:
            self.ledger.report_gap(operator.name)
            return
        has_node = torch.is_grad_enabled() and any(cost.backward for cost in costs)
        first_node = private.next_node_number() - 1 if has_node else None
        self.ledger.charge(costs, first_node, self._scripted_owner(keys))

    def _scripted_owner(self, keys: list[int]) -> str:
        """Calls within a scripted module are invisible, so the weight tells whose work it is."""
        scope = self.ledger.scopes[-1] if self.ledger.scopes else None
        if scope is None or not isinstance(scope.module, torch.jit.ScriptModule):
            return ""
        inside = f"{scope.name}." if scope.name else ""
        owners = (self._weight_owners.get(key, "") for key in keys)
        return next((owner for owner in owners if owner and owner.startswith(inside)), "")

    def whole_operator(
        self, operator: Operator, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        """An operator seen before it is lowered. `run` lowers it, with the recorder watching."""
        formula = operator.formula if self.whole_calls and not private.under_vmap() else None
        if operator.is_composite and not operator.name.startswith("aten::"):
            formula = formula or ((lambda _: ()) if operator.is_free else None)
            return self._foreign(operator.name, formula, operator.bind(args, kwargs), run)
        if formula is None:
            return run()
        inputs = operator.bind(args, kwargs)
        scripted = self._scripted_owner([id(memory_of(tensor)) for tensor in flat_tensors(args)])
        return self.ledger.as_one_call(formula, inputs, run, owner=scripted)

    # ---- autograd functions and extensions

    def _function(self, cls: Any, forward: Callable[..., Any], args: Any) -> Any:
        run = partial(forward, *args)
        inputs = rules.in_signature_order(cls.forward, args, {})[takes_context(cls) :]
        name, formula = rules.function_name(cls), rules.function_formula(cls)
        return self._foreign(name, formula, inputs, run, args[0] if takes_context(cls) else None)

    def _function_backward(self, cls: type, backward: Callable[..., Any], args: Any) -> Any:
        self.ledger.settle_running_node()
        name = rules.function_name(cls)
        return self.execution.run_foreign_backward(name, partial(backward, *args), args[0])

    def _foreign(
        self,
        name: str,
        formula: Formula | None,
        inputs: list[Any],
        run: Callable[[], Any],
        context: Any = None,
    ) -> Any:
        """Code that may compute through raw pointers."""
        run = partial(self.execution.run_foreign, name, run, inputs, context)
        if formula is not None:
            is_function = name.startswith("autograd::")
            result = self.ledger.as_one_call(formula, inputs, run, has_node=is_function)
            self.watches.note_priced(inputs)
            self.execution.inherit(result, inputs)
            return result
        operands = [t for t in flat_tensors(inputs) if t.is_floating_point() and t.numel() > 1]
        if not operands:
            return run()
        watch, start = self.watches.start(max(operands, key=torch.numel)), len(self.ledger.entries)
        try:
            result = run()
        finally:
            self.watches.stop([watch])
        if not watch.explains(result) and not any(map(is_work, self.ledger.entries[start:])):
            self.ledger.report_gap(name.removeprefix("autograd::"))
            self.execution.inherit(result, inputs)
        return result

    def exported(self, tensor: torch.Tensor) -> None:
        if self.ledger.scopes and id(memory_of(tensor)) in self._weight_owners:
            self.ledger.scopes[-1].exported_weight |= is_matrix(tensor)

    # ---- modules

    def _module(self, name: str, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if not self.is_recording():
            if self._thread is not None and self._matrices(module):  # modes are per thread
                self.ledger.entries.append(Gap(name, type(module).__name__))
            return forward(*args, **kwargs)
        if name in self._roi_heads and not self.ledger.in_backward:
            self.ledger.entries.append(BoxCount(name, _boxes_in([*args, *kwargs.values()])))
        self.ledger.enter(Scope(name, module, args))
        try:
            return self.run_module(name, module, forward, args, kwargs)
        finally:
            self.ledger.leave()

    def run_module(self, name: str, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if (formula := rules.rule_for_class(type(module))) is not None:
            inputs = rules.in_signature_order(forward, args, kwargs)
            run = partial(forward, *args, **kwargs)
            result = self.ledger.as_one_call(formula, inputs, run, module)
            self.execution.inherit(result, inputs)
            return result
        if isinstance(module, torch.jit.ScriptModule):
            for operator in self._hidden_in(module):
                self.ledger.report_gap(operator)
            # Function modes do not see into a script.
            with nullcontext() if torch.is_grad_enabled() else private.unlowered():
                return forward(*args, **kwargs)
        entries, start = self.ledger.entries, len(self.ledger.entries)
        watches = [self.watches.start(weight) for weight in self._matrices(module)]
        try:
            result = forward(*args, **kwargs)
        finally:
            self.watches.stop(watches)
        if self.ledger.scopes[-1].exported_weight:
            own = (e for e in entries[start:] if type(e) is Gap or _is_charge_of(e, name))
            bypassed = not any(map(is_work, own))
        elif watches and not any(map(is_work, entries[start:])):
            is_empty = any(not tensor.numel() for tensor in tensors_in((args, kwargs)))
            bypassed = not is_empty and not all(watch.explains(result) for watch in watches)
        else:
            bypassed = False
        if bypassed:
            self.ledger.report_gap(type(module).__name__)
            self.execution.inherit(result, (args, kwargs))
        return result

    def finish(self) -> list[str]:
        """Notes for the report, once every sample has run."""
        return []


def _is_charge_of(entry: Entry, module: str) -> bool:
    return type(entry) is Charge and entry.module == module


def _boxes_in(arguments: list[Any]) -> int:
    """A head takes pooled features, or else whole feature maps and each image's instances."""
    if arguments and isinstance(arguments[0], torch.Tensor):
        return len(arguments[0])
    per_image = arguments[-1] if arguments and isinstance(arguments[-1], list) else []
    return sum(len(instances) for instances in per_image if isinstance(instances, Sized))
