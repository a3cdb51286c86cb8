"""A run that also follows its tensors' memory, and ends with an entry for the peak."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from itertools import zip_longest
from typing import Any

import torch
from torch import nn

from d2flops.passes.memory.lifetimes import Lifetimes
from d2flops.recording.events import TargetsDropped
from d2flops.recording.tracker import OpTracker
from d2flops.torch_utils.call import Call, first_float_weight
from d2flops.torch_utils.objects import tensors_in
from d2flops.torch_utils.operators import Operator, flat_tensors

_SMALL_BYTES = 1 << 24


class MemoryTracker(OpTracker):
    """Sees each tensor as an operator makes or reads it."""

    #: Capacity mode really holds the anchors' targets, which grow with the batch. Past this many
    #: bytes they become unknown, and every filter on them opens.
    most_real_bytes = 1 << 31

    def call(self, model: nn.Module, call: Call, is_on_cpu: bool) -> None:
        weights = [*model.parameters(), *model.buffers()]
        self._lifetimes = Lifetimes(weights, first_float_weight(model).device)
        self._largest_convolution, self._in_linear = 0, False
        self._saw(tensors_in((call.args, call.kwargs)))
        super().call(model, call, is_on_cpu)
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        gradients = gradients if self._backward else []
        self._event_log.add(self._lifetimes.peak(gradients, self._largest_convolution))
        if self._execution.has_spared_memory and type(self) is MemoryTracker:
            self._event_log.add(TargetsDropped())

    def _saw(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            self._lifetimes.saw(tensor, is_real=self._execution.taints.of(tensor) is None)
        if self._decisions.decided:
            self._lifetimes.values_have_decided()

    def _next_step(self) -> None:
        self._lifetimes.next_step(self._pricing.place().module, self._pricing.in_backward)

    def _spare_memory(self, operator: Operator, args: Any) -> None:
        """Small tensors can make a huge one, as boxes and anchors do when they are matched."""
        shapes = [tensor.shape for tensor in flat_tensors(args)] if operator.is_pointwise else []
        expected = 4 * math.prod(map(max, zip_longest(*map(reversed, shapes), fillvalue=1)))
        is_scarce = self._lifetimes.real_bytes + expected > self.most_real_bytes
        self._execution.spare_memory(is_scarce, even_for_small_inputs=expected > _SMALL_BYTES)

    def kernel(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        self._next_step()
        self._spare_memory(operator, args)
        result = super().kernel(operator, args, kwargs)
        self._saw(flat_tensors((*args, *kwargs.values(), result)))
        if operator.name == "aten::convolution":
            size = sum(tensor.nbytes for tensor in (*args[:2], result))
            self._largest_convolution = max(size, self._largest_convolution)
        # Gradients and a bias are added in place, except under a dispatch mode such as ours.
        if operator.name == "aten::add" and (
            self._in_linear or self._pricing.is_computing_gradients
        ):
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

    # No operator shows the results of an extension, or of its stand-in at capacity.

    def _foreign(self, *arguments: Any, **keywords: Any) -> Any:
        return self._made(super()._foreign(*arguments, **keywords))

    def _autograd_backward(self, cls: type, backward: Callable[..., Any], args: Any) -> Any:
        return self._made(super()._autograd_backward(cls, backward, args))

    def _made(self, result: Any) -> Any:
        self._next_step()
        self._saw(tensors_in(result))
        return result


class SparingMemoryTracker(MemoryTracker):
    """For a model whose cost no value can raise, and so loses nothing with its targets."""

    most_real_bytes = 1 << 29
