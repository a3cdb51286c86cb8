"""Every private torch API that d2flops needs, each behind one name or small function."""

import sys
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from d2flops.torch_utils.interrupts import safe_point

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_CPU_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)

#: The types of `torch.ops.aten.mm` and of `torch.ops.aten.mm.default`.
OperatorPacket = torch._ops.OpOverloadPacket
OperatorOverload = torch._ops.OpOverload
#: Contexts that turn off the dispatch modes, and the function modes.
no_dispatch: Any = torch._C._DisableTorchDispatch
no_function_modes = torch._C.DisableTorchFunction
#: A context that skips autograd, which lowers composite operators, so that a mode sees them whole.
unlowered = torch._C._AutoDispatchBelowAutograd
#: Returns whether a transform such as `vmap` is on, which hides a dimension above the dispatcher.
under_vmap = torch._C._are_functorch_transforms_active
#: The two ways in which CUDA computes `scaled_dot_product_attention`.
fused_attention = torch.ops.aten._scaled_dot_product_efficient_attention
unfused_attention = torch.ops.aten._scaled_dot_product_attention_math
#: Returns the leaves of nested containers, in the order that `torch.export` lists its inputs.
pytree_leaves = tree_leaves
#: Returns the number that autograd will give its next node.
next_node_number = torch._C._autograd._get_sequence_nr  # type: ignore[attr-defined]


class DispatchMode(TorchDispatchMode):
    """A mode whose `dispatch` is called for every operator that reaches the dispatcher."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        safe_point()
        if isinstance(func, torch._ops.HigherOrderOperator):
            # It runs the user's functions, under function modes of its own.
            return self.dispatch(func, args, kwargs or {})
        # When the call comes from C++, a function mode is still on and would see it a second time.
        with no_function_modes():
            return self.dispatch(func, args, kwargs or {})

    def dispatch(self, overload: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # compilation is off while we run, and the wrapper is slow


def schema(overload: Any) -> Any:
    """The overload's schema, or None for a higher-order operator."""
    return getattr(overload, "_schema", None)


def packet_name(packet: Any) -> str:
    return str(packet._qualified_op_name)


def overload_name(node: Any) -> str:
    """Which overload a node of a traced graph calls."""
    text = node.schema()
    return "" if text.startswith("(") else torch._C.parse_schema(text).overload_name


def trace_graph(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[Any, Any]:
    """Trace the module, and return the graph and the module's outputs."""
    return torch.jit._get_trace_graph(module, inputs)


def graph_so_far() -> Any:
    """What the running tracer has recorded, before it drops the work that reaches no output."""
    return torch._C._get_tracing_state().graph()


def inlined(graph: Any) -> Any:
    """A copy of a graph, with the bodies of scripted functions in place of their calls."""
    copy = graph.copy()
    torch._C._jit_pass_inline(copy)
    return copy


@contextmanager
def trace_scope(names: list[str]) -> Iterator[None]:
    """Add these names to the scope of the nodes that the tracer records in the block."""
    with ExitStack() as stack:
        if state := torch._C._get_tracing_state():
            state.push_scope("/".join(names))
            stack.callback(state.pop_scope)
        yield


def is_dispatched(overload: Any) -> bool:
    """Whether the dispatcher knows it. Some operators exist only in TorchScript's interpreter."""
    return torch._C._dispatch_has_kernel(overload.name())


def is_composite(overload: Any) -> bool:
    """Whether it runs as other operators. SiLU's gradient has such a form, but also a kernel."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, overload.name())
    if not is_dispatched(overload) or not has_kernel(_COMPOSITE):
        return False
    return not overload.name().startswith("aten::") or not has_kernel(torch._C.DispatchKey.CPU)


def decompose(overload: Any, args: Any, kwargs: Any) -> Any:
    """Run a composite operator's C++ body, as eager mode would."""
    return overload._op_dk(_COMPOSITE, *args, **kwargs)


def operators_with_kernel(dispatch_key: str) -> set[str]:
    """The full names of torch's operators that have a kernel for a key such as "AutocastCPU"."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key(dispatch_key)
    return {name for name in registered if name.startswith("aten::")}


@contextmanager
def replaced_kernels(dispatch_key: str, kernels: Mapping[str, Any]) -> Iterator[None]:
    """In this block, the operators with these full names have these kernels for the key."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that a kernel is overridden
            for name, kernel in kernels.items():
                library.impl(name, kernel, dispatch_key)
        yield


def no_cpu_autocast() -> AbstractContextManager[Any]:
    """A context for the body of an autocast kernel."""
    return torch._C._ExcludeDispatchKeyGuard(_CPU_AUTOCAST)


@cache
def transparent(function: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that runs its body under a function mode.

    The original hands itself to the mode, which then sees nothing of the calls inside it.
    """
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    scope = {**function.__globals__, **dict.fromkeys(checks, lambda *_: False)}
    copy = types.FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def native_function(name: str) -> Any:
    """The C function that Python code reaches for `aten::name`, if there is one."""
    owners = torch._C._nn, torch._C._VariableFunctions, torch._C._linalg  # type: ignore
    return next((getattr(owner, name) for owner in owners if hasattr(owner, name)), None)


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether it is nested or a subclass, and so may have a kernel for a composite operator."""
    return (
        tensor.is_nested or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )


def is_a_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is a subclass, such as a quantized weight, whose data is in its attributes."""
    if tensor.is_nested or not has_own_dispatch(tensor):
        return False
    try:
        return not tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return True


def running_node_number() -> int | None:
    """The number of the autograd node whose backward is running."""
    node: Any = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def run_backward(outputs: list[torch.Tensor], gradients: list[torch.Tensor]) -> None:
    """`torch.autograd.backward`, with function modes left on for what is recomputed."""
    keeps_graph = creates_graph = False
    arguments = tuple(outputs), tuple(gradients), keeps_graph, creates_graph, ()
    engine = torch.autograd.graph._engine_run_backward
    engine(*arguments, allow_unreachable=True, accumulate_grad=True)


def stored_elements(sparse: torch.Tensor) -> int:
    values = sparse._values() if sparse.layout is torch.sparse_coo else sparse.values()
    return values.numel()


def sparse_parts(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return sparse._indices(), sparse._values()


def packed_weight(packed: Any) -> torch.Tensor | None:
    """The weight inside a quantized layer's packed parameters."""
    try:
        return packed.unpack()[0]
    except (AttributeError, RuntimeError, NotImplementedError):
        return None


def quantized_weights(module: Any) -> Any:
    """The weights and biases that one of torch's quantized layers keeps packed, or None."""
    packed = getattr(module, "_packed_params", None)
    for owner, method in ((module, "_weight_bias"), (packed, "_weight_bias"), (packed, "_weight")):
        if isinstance(owner, torch.nn.Module) and callable(getattr(owner, method, None)):
            return getattr(owner, method)()
    return None


def script_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """The state that a scripted module keeps in C++, outside its `__dict__`."""
    concrete = getattr(module, "_concrete_type", None)
    names = ["training", *(concrete.get_attributes() if concrete else ())]
    found = {}
    for name in names:
        with suppress(AttributeError, RuntimeError):  # Python has no class for a loaded object
            found[name] = getattr(module, name)
    return found


def is_an_exported_module(module: torch.nn.Module) -> bool:
    """Whether it is what an exported program's `module()` returns."""
    return any(cls.__name__ == "_StatefulGraphModule" for cls in type(module).__mro__)


def example_size(size: Any) -> int:
    """A number for a size of an exported program, which may be symbolic."""
    return size if type(size) is int else int(size.node.hint or 1)


def parameter_slots(module: torch.nn.Module) -> Any:
    """The mapping that holds a module's own parameters."""
    return module._parameters


def has_forward_hooks(module: torch.nn.Module) -> bool:
    everywhere = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
    )


def ignored_by_ddp(module: torch.nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def gradient_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    """The hooks that `Tensor.register_hook` has added, by their handle's id."""
    return tensor._backward_hooks or {}


@contextmanager
def nondeterministic_kernels() -> Iterator[None]:
    """Turn deterministic algorithms off. The public switch imports and alters the compiler."""
    was_on = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(False, warn_only=warn_only)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=warn_only)


@contextmanager
def eager_only() -> Iterator[None]:
    """In this block, functions under `torch.compile` run as they were written."""
    with ExitStack() as stack:
        dynamo = sys.modules.get("torch._dynamo")
        if dynamo and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        elif dynamo:  # before torch 2.6: take away the switch that each of them turns on
            for name in {"set_eval_frame", "_maybe_set_eval_frame"} & set(vars(dynamo.eval_frame)):
                stack.enter_context(patch.object(dynamo.eval_frame, name, lambda _: None))
            stack.enter_context(dynamo.config.patch(error_on_nested_jit_trace=False))
        yield


@contextmanager
def cuda_autocast_on_cpu() -> Iterator[None]:
    """Make a model's `torch.autocast("cuda", enabled=...)` switch the CPU's autocast too.

    Without a GPU, that object forgets its `enabled`, so we record it. One that was made before this
    block, as a decorator is, is taken to turn autocast off, which nearly all of those do.
    """
    cls: Any = torch.autocast
    make, enter, leave = cls.__init__, cls.__enter__, cls.__exit__
    before: list[bool] = []

    def __init__(  # noqa: N807
        self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *a: Any, **k: Any
    ) -> None:
        make(self, device_type, dtype, enabled, *a, **k)
        self.was_asked_on = enabled

    def __enter__(self: Any) -> Any:  # noqa: N807  (Ctrl-C waits in a function of this name)
        before.append(torch.is_autocast_enabled("cpu"))
        if self.device == "cuda":
            torch.set_autocast_enabled("cpu", getattr(self, "was_asked_on", self._enabled))
        return enter(self)

    def __exit__(self: Any, *error: Any) -> Any:  # noqa: N807
        try:
            return leave(self, *error)
        finally:
            torch.set_autocast_enabled("cpu", before.pop())

    with patch.multiple(cls, __init__=__init__, __enter__=__enter__, __exit__=__exit__):
        yield


@contextmanager
def custom_fwd_on_cpu() -> Iterator[None]:
    """Make code that asks about CUDA's autocast, as `torch.amp.custom_fwd` does, get the CPU's."""
    module, is_enabled = torch.amp.autocast_mode, torch.is_autocast_enabled
    cast = module._cast
    with (
        patch.object(module, "_cast", lambda value, _, dtype: cast(value, "cpu", dtype)),
        patch.object(torch, "is_autocast_enabled", lambda *_: is_enabled("cpu")),
    ):
        yield


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    return bool(vars(module).get("_is_fsdp_managed_module"))
