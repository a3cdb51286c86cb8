"""The torch function mode, which sees calls as the model wrote them.

The dispatcher sees them only after torch has lowered them: `linear` arrives as `addmm` or `mm`,
and `tolist` not at all. This mode catches the calls for which that matters.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from d2flops.recording.executor import Executor
from d2flops.recording.taint.decisions import SELECTING
from d2flops.torch_utils import private
from d2flops.torch_utils.devices import MOVES, for_the_cpu
from d2flops.torch_utils.operators import Operator, operator_named, operator_of

# Operators whose lowered form loses their name or their cost, or varies with the backend.
_PRICED_WHOLE = """
    linear matmul linalg_matmul einsum tensordot inner linalg_vecdot bilinear cdist
    scaled_dot_product_attention lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell adaptive_avg_pool2d instance_norm
""".split()
_WHOLE = {private.native_function(name): f"aten::{name}" for name in _PRICED_WHOLE}
_WHOLE |= dict.fromkeys((Tensor.matmul, Tensor.__matmul__), "aten::matmul")
_WHOLE[Tensor.inner] = "aten::inner"
# Priced whole if complex: torch lowers that to three real ones, a trick no other product gets.
_CONVOLUTIONS = {
    getattr(torch, name): f"aten::{name}"
    for name in (f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3))
}
# Python functions of torch that call operators priced whole, so the mode stays on in them.
_LOOKED_INTO = {
    torch.einsum,
    torch.tensordot,
    torch.cdist,
    functional.multi_head_attention_forward,
    functional.adaptive_avg_pool2d,
    functional.instance_norm,
    functional.interpolate,
}
_EXPORTS = {Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.data_ptr, Tensor.__dlpack__}
_OPERATOR_TYPES = (private.OperatorPacket, private.OperatorOverload)


def _operator_to_see_whole(function: Any, args: Any, kwargs: Any) -> Operator | None:
    """The operator behind one of the functions above, or behind a call through `torch.ops`."""
    if function in _CONVOLUTIONS:
        is_complex = (args[0] if args else kwargs["input"]).is_complex()
        return operator_named(_CONVOLUTIONS[function]) if is_complex else None
    if isinstance(function, private.OperatorOverload):
        return operator_of(function)
    if isinstance(function, private.OperatorPacket):
        name = private.packet_name(function)
        return None if name.startswith("quantized::") else operator_named(name)  # overloads differ
    return operator_named(_WHOLE[function])


class FunctionMode(TorchFunctionMode):
    """Sends calls to the executor's handlers, and to the two `OpTracker` methods that it is given.

    Without `whole_calls`, `linear` and its like are left to be priced as their kernels.
    """

    def __init__(
        self,
        executor: Executor,
        whole_operator: Callable[[Operator, Any, Any, Callable[[], Any]], Any],
        exported: Callable[[Tensor, bool], None],
        whole_calls: bool,
        is_on_cpu: bool,
    ) -> None:
        super().__init__()
        self._whole_operator, self._exported, self._is_on_cpu = whole_operator, exported, is_on_cpu
        self._decisions, self._handlers = executor.decisions, executor.handlers()
        self._caught = set(self._handlers)
        if whole_calls:
            self._caught.update(_WHOLE, _CONVOLUTIONS, _LOOKED_INTO)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func in MOVES or (kwargs and "device" in kwargs)) and self._is_on_cpu:
            func, args, kwargs = for_the_cpu(func, args, kwargs)
        decisions, kwargs = self._decisions, kwargs or {}
        if not decisions.decided and (decisions.selections.by_id or func in SELECTING):
            run = partial(self._call, func, args, kwargs)
            return decisions.follow_selections(func, (*args, *kwargs.values()), run)
        return self._call(func, args, kwargs)

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function not in self._caught and not isinstance(function, _OPERATOR_TYPES):
            return function(*args, **kwargs)
        if function in _EXPORTS:
            self._exported(args[0], function is Tensor.tolist)
        if function in self._handlers:
            return self._handlers[function](function, args, kwargs)
        if function in _LOOKED_INTO:
            with self:
                return private.transparent(function)(*args, **kwargs)
        if (operator := _operator_to_see_whole(function, args, kwargs)) is None:
            return function(*args, **kwargs)
        return self._whole_operator(operator, args, kwargs, lambda: function(*args, **kwargs))
