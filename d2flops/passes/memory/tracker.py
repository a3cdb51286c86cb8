"""Trackers that also follow the memory of a run's tensors, and log its peak as the last event."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from itertools import zip_longest
from typing import Any

import torch
from torch import nn

from d2flops.passes.memory.lifetimes import Lifetimes
from d2flops.recording.calls import KernelCall
from d2flops.recording.capacity.executor import LARGEST_REAL, CapacityExecutor
from d2flops.recording.capacity.matchers.replay import ReplayingExecutor
from d2flops.recording.tracker import OpTracker
from d2flops.torch_utils.call import Call, first_float_weight
from d2flops.torch_utils.objects import tensors_in
from d2flops.torch_utils.operators import Operator, flat_tensors

# Capacity mode really holds the anchors' targets, which grow with the batch. Past this many bytes
# it keeps only their shapes.
_MOST_REAL_BYTES = 1 << 31
# From then on, or in a replay, only operators within these limits still run for real.
_SMALL_OUTPUT_BYTES, _SMALL_INPUT_ELEMENTS = 1 << 23, 1 << 21


class MemoryTracker(OpTracker):
    """Shows each tensor to `Lifetimes`, as an operator makes or reads it."""

    def call(self, model: nn.Module, call: Call, is_on_cpu: bool) -> None:
        weights = [*model.parameters(), *model.buffers()]
        self._lifetimes = Lifetimes(weights, first_float_weight(model).device)
        self._largest_convolution, self._in_linear = 0, False
        self._saw(tensors_in((call.args, call.kwargs)))
        if self._snapshot.earlier:  # in a sequence, what earlier frames left is in memory too
            self._saw([item for item in self._snapshot.held_objects if torch.is_tensor(item)])
        super().call(model, call, is_on_cpu)
        gradients = [w.grad for w in model.parameters() if self._training and w.grad is not None]
        self._log.add(self._lifetimes.peak(gradients, self._largest_convolution))

    def _saw(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            self._lifetimes.saw(tensor, is_real=self._executor.taints.of(tensor) is None)
        if self._decisions.decided:
            self._lifetimes.values_have_decided()

    def _next_step(self) -> None:
        module = self._pricing.place().module
        # One activation layer may serve every block, and has only the name that the first gave it.
        if len(self._modules) > 1 and not module.startswith(caller := self._modules[-2].name):
            is_stateless = next(self._modules[-1].module.parameters(), None) is None
            module = caller if is_stateless else module
        self._lifetimes.next_step(module, self._pricing.in_backward)

    def _largest_real(self, operator: Operator, args: Any) -> int:
        """The most elements that this call's operands may have, if it is to run for real."""
        # Small tensors can broadcast to a huge one, as boxes and anchors do when they are matched.
        shapes = [tensor.shape for tensor in flat_tensors(args)] if operator.is_pointwise else []
        expected = 4 * math.prod(map(max, zip_longest(*map(reversed, shapes), fillvalue=1)))
        if operator.name == "aten::repeat":
            expected = args[0].nbytes * math.prod(args[1])
        needs_values = not isinstance(self._executor, ReplayingExecutor) or self._executor.computes
        if self._lifetimes.real_bytes + expected <= _MOST_REAL_BYTES and needs_values:
            return LARGEST_REAL
        return 0 if expected > _SMALL_OUTPUT_BYTES else _SMALL_INPUT_ELEMENTS

    def kernel(self, kernel: KernelCall) -> Any:
        operator, args = kernel.operator, kernel.args
        self._next_step()
        if isinstance(self._executor, CapacityExecutor):
            self._executor.largest_real = self._largest_real(operator, args)
        result = super().kernel(kernel)
        self._saw(kernel.tensors + flat_tensors([result]))
        if operator.name == "aten::convolution":
            size = sum(tensor.nbytes for tensor in (*args[:2], result))
            self._largest_convolution = max(size, self._largest_convolution)
        # Gradients and a bias are added in place, except under a dispatch mode such as ours.
        is_a_sum = operator.name == "aten::add"
        if is_a_sum and (self._in_linear or self._pricing.is_computing_gradients):
            if isinstance(args[0], torch.Tensor) and args[0].shape == result.shape:
                self._lifetimes.may_be_overwritten(args[0])
        return result

    def whole_operator(
        self, operator: Operator, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        with ExitStack() as stack:
            if operator.name == "aten::linear":
                stack.callback(setattr, self, "_in_linear", self._in_linear)
                self._in_linear = True
            if operator.name == "aten::lstm":  # shapes do not say what oneDNN's kernel saves
                one_dnn = torch.backends.mkldnn
                stack.callback(setattr, one_dnn, "enabled", one_dnn.enabled)
                one_dnn.enabled = False  # type: ignore[assignment]
            return super().whole_operator(operator, args, kwargs, run)

    # No operator shows the results of an extension, nor those that capacity mode makes for it.

    def _extension(self, *arguments: Any) -> Any:
        return self._made(super()._extension(*arguments))

    def _autograd_backward(self, cls: type, backward: Callable[..., Any], args: Any) -> Any:
        return self._made(super()._autograd_backward(cls, backward, args))

    def _made(self, result: Any) -> Any:
        self._next_step()
        self._saw(tensors_in(result))
        return result
