"""The two torch modes through which the recorder sees a run."""

from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from d2flops.runtime import private
from d2flops.runtime.operators import Operator, flat_tensors, operator_named, operator_of

if TYPE_CHECKING:
    from d2flops.recording.recorder import Recorder

# Operators whose lowered form loses their name or their cost, or varies with the backend.
_PRICED_WHOLE = """
    linear matmul linalg_matmul einsum tensordot inner linalg_vecdot bilinear cdist
    scaled_dot_product_attention lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell adaptive_avg_pool2d instance_norm
""".split()
# Python functions of torch that call those.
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


@cache
def _whole_functions() -> dict[Any, Operator | None]:
    functions = {private.native_function(name): name for name in _PRICED_WHOLE}
    functions |= {Tensor.matmul: "matmul", Tensor.__matmul__: "matmul", Tensor.inner: "inner"}
    return {function: operator_named(f"aten::{name}") for function, name in functions.items()}


class OperatorMode(private.DispatchMode):
    """Sees what runs, after torch has lowered it."""

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self._recorder = recorder

    def dispatch(self, overload: Any, args: Any, kwargs: Any) -> Any:
        operator = operator_of(overload)
        # A composite operator gets here whole when autograd is off.
        if operator.is_composite and not any(map(private.has_own_dispatch, flat_tensors(args))):

            def lower() -> Any:
                with self:
                    return private.decompose(overload, args, kwargs)

            return self._recorder.whole_operator(operator, args, kwargs, lower)
        if operator.is_view and not operator.mutates:
            return overload(*args, **kwargs)
        return self._recorder.operator(operator, args, kwargs)


class FunctionMode(TorchFunctionMode):
    """Sees calls as the model wrote them."""

    def __init__(self, recorder: "Recorder", whole_calls: bool) -> None:
        super().__init__()
        self._recorder = recorder
        self._execution = recorder.execution
        self._handlers = dict(self._execution.handlers)
        self._handlers.update(dict.fromkeys(_EXPORTS, self._export))
        if whole_calls:
            self._handlers.update(dict.fromkeys(_whole_functions(), self._whole))
            self._handlers.update(dict.fromkeys(_LOOKED_INTO, self._look_into))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = self._handlers.get(func)
        if handler is None:
            if not isinstance(func, _OPERATOR_TYPES):
                return func(*args, **kwargs) if kwargs else func(*args)
            handler = self._registered
        return handler(func, args, kwargs or {})

    def _look_into(self, function: Any, args: Any, kwargs: Any) -> Any:
        with self:
            return private.transparent(function)(*args, **kwargs)

    def _whole(
        self, function: Any, args: Any, kwargs: Any, operator: Operator | None = None
    ) -> Any:
        operator = operator or _whole_functions()[function]
        assert operator is not None
        return self._recorder.whole_operator(
            operator, args, kwargs, lambda: function(*args, **kwargs)
        )

    def _registered(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A call through `torch.ops`."""
        if isinstance(function, private.OperatorOverload):
            return self._whole(function, args, kwargs, operator_of(function))
        operator = operator_named(private.packet_name(function))
        if operator is None or operator.name.startswith("quantized::"):  # overloads differ
            return function(*args, **kwargs)
        return self._whole(function, args, kwargs, operator)

    def _export(self, function: Any, args: Any, kwargs: Any) -> Any:
        self._recorder.exported(args[0])
        handler = self._execution.handlers.get(function)
        return handler(function, args, kwargs) if handler else function(*args, **kwargs)
