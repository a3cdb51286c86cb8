"""The two torch modes through which the recorder sees a run."""

from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from d2flops.recording.executor import Measured
from d2flops.recording.taint.decisions import SELECTING
from d2flops.torch_utils import private
from d2flops.torch_utils.cuda_calls import MOVES, for_the_cpu
from d2flops.torch_utils.operators import Operator, flat_tensors, operator_named, operator_of

# Operators whose lowered form loses their name or their cost, or varies with the backend.
_PRICED_WHOLE = """
    linear matmul linalg_matmul einsum tensordot inner linalg_vecdot bilinear cdist
    scaled_dot_product_attention lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell adaptive_avg_pool2d instance_norm
""".split()
# torch lowers a complex one to three real ones, by a trick that no other product gets.
_CONVOLUTIONS = {
    getattr(torch, name): f"aten::{name}"
    for name in (f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3))
}
# Python functions of torch that call operators priced whole, so the mode stays on in them.
_LOOKED_INTO = (
    torch.einsum,
    torch.tensordot,
    torch.cdist,
    functional.multi_head_attention_forward,
    functional.adaptive_avg_pool2d,
    functional.instance_norm,
    functional.interpolate,
)
_EXPORTS = (Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.data_ptr, Tensor.__dlpack__)
_OPERATOR_TYPES = (private.OperatorPacket, private.OperatorOverload)


class Listener(Protocol):
    """What the modes hand each call to. It carries the call out, and returns the result."""

    def kernel(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        """An operator that torch lowers no further."""

    def whole_operator(
        self, operator: Operator, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        """An operator seen before it is lowered. `run` lowers it, with the modes still on."""

    def exported(self, tensor: Tensor, as_list: bool) -> None:
        """A tensor's values are about to leave torch: as a Python list, or as memory."""


@cache
def _whole_functions() -> dict[Any, Operator | None]:
    functions = {private.native_function(name): name for name in _PRICED_WHOLE}
    functions |= {Tensor.matmul: "matmul", Tensor.__matmul__: "matmul", Tensor.inner: "inner"}
    return {function: operator_named(f"aten::{name}") for function, name in functions.items()}


class OperatorMode(private.DispatchMode):
    """Sees what runs, after torch has lowered it."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener

    def dispatch(self, overload: Any, args: Any, kwargs: Any) -> Any:
        operator = operator_of(overload)
        # A composite operator gets here whole when autograd is off.
        if operator.is_composite and not any(map(private.has_own_dispatch, flat_tensors(args))):

            def lower() -> Any:
                with self:
                    return private.decompose(overload, args, kwargs)

            return self._listener.whole_operator(operator, args, kwargs, lower)
        if operator.is_view and not operator.mutates:
            return overload(*args, **kwargs)
        return self._listener.kernel(operator, args, kwargs)


class FunctionMode(TorchFunctionMode):
    """Sees calls as the model wrote them."""

    def __init__(
        self, listener: Listener, execution: Measured, whole_calls: bool, is_on_cpu: bool
    ) -> None:
        super().__init__()
        self._is_on_cpu = is_on_cpu
        self._listener, self._decisions = listener, execution.decisions
        self._handlers = execution.handlers()
        # Unbound methods: bound ones would form a cycle, which would keep the model alive.
        self._methods: dict[Any, Any] = dict.fromkeys(self._handlers, FunctionMode._handle)
        self._methods |= dict.fromkeys(_EXPORTS, FunctionMode._export)
        if whole_calls:
            self._methods |= dict.fromkeys(_whole_functions(), FunctionMode._whole)
            self._methods |= dict.fromkeys(_CONVOLUTIONS, FunctionMode._convolution)
            self._methods |= dict.fromkeys(_LOOKED_INTO, FunctionMode._look_into)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func in MOVES or (kwargs and "device" in kwargs)) and self._is_on_cpu:
            func, args, kwargs = for_the_cpu(func, args, kwargs)
        decisions = self._decisions
        if not decisions.decided and (decisions.selections.by_key or func in SELECTING):
            arguments = (*args, *kwargs.values()) if kwargs else args
            return decisions.follow_selections(
                func, arguments, lambda: self._call(func, args, kwargs)
            )
        return self._call(func, args, kwargs)

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        method = self._methods.get(func)
        if method is None:
            if not isinstance(func, _OPERATOR_TYPES):
                return func(*args, **kwargs) if kwargs else func(*args)
            method = FunctionMode._registered
        return method(self, func, args, kwargs or {})

    def _handle(self, function: Any, args: Any, kwargs: Any) -> Any:
        return self._handlers[function](function, args, kwargs)

    def _look_into(self, function: Any, args: Any, kwargs: Any) -> Any:
        with self:
            return private.transparent(function)(*args, **kwargs)

    def _whole(
        self, function: Any, args: Any, kwargs: Any, operator: Operator | None = None
    ) -> Any:
        operator = operator or _whole_functions()[function]
        assert operator is not None
        return self._listener.whole_operator(
            operator, args, kwargs, lambda: function(*args, **kwargs)
        )

    def _convolution(self, function: Any, args: Any, kwargs: Any) -> Any:
        if (args[0] if args else kwargs["input"]).is_complex():
            return self._whole(function, args, kwargs, operator_named(_CONVOLUTIONS[function]))
        return function(*args, **kwargs)

    def _registered(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A call through `torch.ops`."""
        if isinstance(function, private.OperatorOverload):
            return self._whole(function, args, kwargs, operator_of(function))
        operator = operator_named(private.packet_name(function))
        if operator is None or operator.name.startswith("quantized::"):  # overloads differ
            return function(*args, **kwargs)
        return self._whole(function, args, kwargs, operator)

    def _export(self, function: Any, args: Any, kwargs: Any) -> Any:
        self._listener.exported(args[0], as_list=function is Tensor.tolist)
        handler = self._handlers.get(function)
        return handler(function, args, kwargs) if handler else function(*args, **kwargs)
