"""The dispatch mode that follows one run, and has each call in it executed, priced and checked.

There is a method for each kind of call: `module`, `kernel`, `whole_operator` and `_extension`.
"""

import re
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
from d2flops.recording.calls import KernelCall, ModuleCall
from d2flops.recording.events import Decided, LayerRanPerChannel, Mergeable
from d2flops.recording.executor import Executor
from d2flops.recording.function_mode import FunctionMode
from d2flops.recording.mergeable import MergeableBranches
from d2flops.recording.pricing import Pricing
from d2flops.recording.sizes import Sizes
from d2flops.recording.taint.pixels import is_an_image
from d2flops.recording.taint.weights import WeightStorages, WeightValues
from d2flops.recording.uncounted.hand_written import HandWrittenProducts
from d2flops.recording.uncounted.hidden_work import HiddenWork
from d2flops.recording.used_weights import UsedWeights
from d2flops.torch_utils import private, rules
from d2flops.torch_utils.call import Call
from d2flops.torch_utils.objects import memory_of, tensors_in
from d2flops.torch_utils.operators import Operator, flat_tensors, operator_of
from d2flops.torch_utils.wrappers import SCRIPTS


class OpTracker(private.DispatchMode):
    """Follows one call of a model, and its backward pass if there is one.

    The memory pass and `compat/` have subclasses, which extend the methods for each kind of call.
    """

    #: Price `linear`, `einsum` and the like as written, and not as the kernels behind them.
    whole_calls = True

    def __init__(
        self,
        executor: Executor,
        training: bool,
        snapshot: Snapshot,
        weights: WeightStorages,
        box_heads: Collection[str],
        lists_outputs: bool,
    ) -> None:
        super().__init__()
        self._executor, self._training, self._lists_outputs = executor, training, lists_outputs
        self._snapshot, self._weights = snapshot, weights
        self._log, self._modules = executor.log, executor.modules
        self._decisions = executor.decisions
        self._thread = threading.get_ident()
        self._pricing = Pricing(executor, training)
        self._hidden_work = HiddenWork(self._log, self._modules, weights)
        self._weight_values = WeightValues(self._log, executor.taints, weights)
        self._products = HandWrittenProducts(executor.taints, self._weight_values)
        self._branches = MergeableBranches(executor.taints)
        self._sizes = Sizes(executor, box_heads)
        self._used = UsedWeights(weights)

    def call(self, model: nn.Module, call: Call, is_on_cpu: bool) -> None:
        """Run the model. The events go into the executor's log."""
        function_mode = FunctionMode(
            self._executor, self.whole_operator, self._exported, self.whole_calls, is_on_cpu
        )
        autograd_functions = intercept_functions(self._autograd_forward, self._autograd_backward)
        with autograd_functions, function_mode, self:
            output = self._forward(model, call)
            if self._training and self._executor.runs_backward:
                self._back_propagate(output)
        if self._decisions.decided:
            self._log.add(Decided())
        self._hidden_work.log_work_outside_torch()
        self._log.add(self._used.event())
        if self._sizes.ran_per_channel():
            self._log.add(LayerRanPerChannel())
        if self._lists_outputs:
            self._log.add(self._sizes.output_shapes())

    def _forward(self, model: nn.Module, call: Call) -> Any:
        return model(*call.args, **call.kwargs)

    def _back_propagate(self, output: Any) -> None:
        results = differentiable_results(output)
        if not results:
            raise InputError(
                "`training=True` needs a backward pass, but no output of the model requires a "
                "gradient. Unfreeze a parameter, and pass the targets that its loss needs."
            )
        seeds = [self._executor.seed_gradient(result) for result in results]
        self._pricing.in_backward = True
        private.run_backward(results, seeds)

    # ---- modules

    def module(self, name: str, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        """Run a module's `forward`, with the work inside attributed to it."""
        self._used.saw_call(name)
        if threading.get_ident() != self._thread:
            self._used.saw_hidden_code(name)
            self._hidden_work.saw_other_thread(name, module)
            return forward(*args, **kwargs)
        call, is_forward = ModuleCall(name, module, args, kwargs), not self._pricing.in_backward
        if is_forward:
            self._sizes.entered(call)
        self._modules.append(call)
        self._pricing.module_changed()
        try:
            result = self._run_module(call, forward)
            if self._lists_outputs and is_forward:
                self._sizes.saw_output(name, result)
            return result
        finally:
            if is_forward:
                self._sizes.left()
            self._modules.pop()
            self._pricing.module_changed()

    def _run_module(self, call: ModuleCall, forward: Any) -> Any:
        module, run = call.module, partial(forward, *call.args, **call.kwargs)
        if (formula := rules.rule_for_class(type(module))) is not None:
            inputs = rules.in_signature_order(forward, call.args, call.kwargs)
            self._decisions.passed_to_hidden_code(inputs)
            self._used.saw_hidden_code(call.name)
            return self._run_priced(formula, inputs, run, module=module)
        if isinstance(module, SCRIPTS):
            self._decisions.passed_to_hidden_code((call.args, call.kwargs))
            self._used.saw_hidden_code(call.name, but=self._weights.parameter_names)
            # `optimize_for_inference` takes convolutions out of the dispatcher.
            for name in re.findall("prim::mkldnn_convolution", str(getattr(module, "graph", ""))):
                self._pricing.log_uncounted(name)
            # Function modes do not see into a script, so its operators must reach us whole.
            with nullcontext() if torch.is_grad_enabled() else private.unlowered():
                return run()
        result, hid_work = self._hidden_work.run_module(call, run)
        if hid_work:
            self._used.saw_hidden_code(call.name)
            self._pricing.log_uncounted(type(module).__name__)
            self._executor.inherit_taint(result, (call.args, call.kwargs))
        return result

    def _run_priced(self, formula: Formula, inputs: Any, run: Any, **details: Any) -> Any:
        """Run a module or an extension whose formula covers all that it does, seen or not."""
        self._used.saw_operands(tensors_in(inputs))
        with self._hidden_work.priced_call(inputs):
            result = self._pricing.count_as_one_call(formula, inputs, run, **details)
        self._executor.inherit_taint(result, inputs)
        return result

    # ---- operators

    def dispatch(self, overload: Any, args: Any, kwargs: Any) -> Any:
        """Torch calls this in place of each operator."""
        operator = operator_of(overload)
        # A composite operator gets here whole when autograd is off.
        if operator.is_composite and not any(map(private.has_own_dispatch, flat_tensors(args))):

            def lower() -> Any:
                with self:
                    return private.decompose(overload, args, kwargs)

            return self.whole_operator(operator, args, kwargs, lower)
        if operator.is_view and not operator.mutates:
            return overload(*args, **kwargs)
        return self.kernel(KernelCall(operator, args, kwargs))

    def kernel(self, kernel: KernelCall) -> Any:
        """Run and price an operator that torch lowers no further."""
        operator = kernel.operator
        if operator.may_write:
            for tensor in operator.at_risk(kernel.args, kernel.kwargs):
                self._snapshot.before_write(tensor)
            if operator.is_view:
                return kernel.run()
        if self._decisions.selections.has_any(kernel.storage_ids):  # from a script or an extension
            self._decisions.decided = True
        if not (operator.allocates or self._weights.parameter_ids.isdisjoint(kernel.storage_ids)):
            self._used.saw_operands(kernel.tensors)
        result = self._executor.run(kernel)
        if operator.name == "aten::_to_copy":
            self._executor.saw_cast(kernel, result)
        self._executor.infinities.saw_kernel(kernel, result)
        self._hidden_work.saw_kernel(kernel, result)
        if self._modules:
            self._inspect(kernel, result, self._modules[-1])
        if self._training:
            self._pricing.count_gradients()
        if operator.formula is not None or not operator.is_free:
            self._pricing.count_kernel(kernel, result, self._scripted_owner(kernel.tensors))
        return result

    def _inspect(self, kernel: KernelCall, result: Any, call: ModuleCall) -> None:
        """Show a module's kernel to the helpers that only watch."""
        if kernel.operator.pads_or_resizes:
            self._sizes.saw_padding_or_resizing(result)
        elif kernel.operator.name == "aten::convolution" and not self._pricing.in_backward:
            self._sizes.saw_convolution(kernel)
        if self._products.is_completed_by(kernel, result, call.name):
            self._pricing.log_uncounted(type(call.module).__name__)
        if not self._training and self._branches.are_summed_by(kernel, result):
            self._log.add(Mergeable(call.name))
        if self._weight_values.are_among(kernel.storage_ids):
            self._weight_values.saw_kernel(kernel, result)
            self._products.saw_weights(kernel, result, call.name)

    def whole_operator(
        self, operator: Operator, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        """Run and price an operator, such as `linear`, that `run` lowers to kernels."""
        formula = operator.formula if self.whole_calls and not private.under_vmap() else None
        if operator.is_composite and not operator.name.startswith("aten::"):
            formula = formula or ((lambda _: ()) if operator.is_free else None)
            return self._extension(operator.name, formula, operator.bind(args, kwargs), run, None)
        if formula is None:
            return run()
        inputs, owner = operator.bind(args, kwargs), self._scripted_owner(flat_tensors(args))
        start = len(self._log)
        result = self._pricing.count_as_one_call(formula, inputs, run, owner=owner)
        # A distance other than the Euclidean is free between boxes, but to weights it is a layer.
        if operator.name == "aten::cdist" and not self._log.has_work_since(start):
            if any(map(self._weight_values.is_from_a_matrix, flat_tensors(inputs))):
                self._pricing.log_uncounted(operator.name)
        return result

    def _exported(self, tensor: torch.Tensor, as_list: bool) -> None:
        """Note that a tensor's values are about to leave torch: as a Python list, or as memory."""
        self._used.saw_operands([tensor])
        is_pixels = self._executor.taints.of(tensor) or self._decisions.pixels_untracked
        if is_pixels and (is_an_image(tensor) or not as_list):
            self._hidden_work.saw_pixels_leave(as_an_image=is_an_image(tensor))
        if as_list:
            self._weight_values.note_decision_by([tensor])
        self._hidden_work.saw_export(tensor, self._weight_values.are_in(tensor))

    def _scripted_owner(self, operands: list[torch.Tensor]) -> str:
        """In a script, whose module calls are invisible: the module whose weight is an operand."""
        call = self._modules[-1] if self._modules else None
        if call is None or not isinstance(call.module, SCRIPTS):
            return ""
        inside = f"{call.name}." if call.name else ""
        owners = (self._weights.owners.get(id(memory_of(tensor)), "") for tensor in operands)
        return next((owner for owner in owners if owner and owner.startswith(inside)), "")

    # ---- extensions

    def _autograd_forward(self, cls: Any, forward: Callable[..., Any], args: Any) -> Any:
        inputs = rules.in_signature_order(cls.forward, args, {})
        context, inputs = (args[0], inputs[1:]) if takes_context(cls) else (None, inputs)
        name, formula = rules.function_name(cls), rules.function_formula(cls)
        return self._extension(name, formula, inputs, partial(forward, *args), context)

    def _autograd_backward(self, cls: type, backward: Callable[..., Any], args: Any) -> Any:
        self._pricing.count_gradients()
        name, run = rules.function_name(cls), partial(backward, *args)
        run = partial(self._executor.run_extension_backward, name, run, args[0])
        if rules.function_formula(cls) is not None:
            return run()
        result, hid_work = self._hidden_work.run_backward(run)
        if hid_work:
            self._pricing.log_uncounted(cls.__name__)
        return result

    def _extension(
        self, name: str, formula: Formula | None, inputs: list[Any], run: Any, context: Any
    ) -> Any:
        """Run an autograd function or a C++ operator. No mode sees its use of raw pointers."""
        self._decisions.passed_to_hidden_code(inputs)
        run = partial(self._executor.run_extension, name, run, inputs, context)
        if formula is not None:
            return self._run_priced(formula, inputs, run, has_node=name.startswith("autograd::"))
        self._used.saw_operands(flat_tensors(inputs))
        result, hid_work = self._hidden_work.run_extension(inputs, run)
        if hid_work:
            self._pricing.log_uncounted(name.removeprefix("autograd::"))
            self._executor.inherit_taint(result, inputs)
        return result
