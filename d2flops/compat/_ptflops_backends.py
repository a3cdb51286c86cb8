"""ptflops' two backends, which both count contractions with their bias.

`pytorch` counts by layer, and has prices for other layers too. `aten` counts by operator.
"""

import dis
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from d2flops.compat._layers import Layer, record, walk
from d2flops.costs import Cost, CountedOp
from d2flops.recording.calls import KernelCall
from d2flops.recording.events import UncountedOp
from d2flops.recording.tracker import OpTracker
from d2flops.torch_utils.call import Call
from d2flops.torch_utils.objects import tensors_in

_POOL_NAMES = [
    f"{kind}_pool{n}d" for kind in ("max", "avg", "adaptive_max", "adaptive_avg") for n in "123"
]
_POOLS = tuple(getattr(nn, name.title().replace("_", "").replace("D", "d")) for name in _POOL_NAMES)
_ACTIVATIONS = (nn.ReLU, nn.PReLU, nn.ELU, nn.LeakyReLU, nn.ReLU6, nn.GELU)
_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm)
_RECURRENT = (nn.RNNBase, nn.RNNCellBase)
_CONTRACTIONS = (nn.modules.conv._ConvNd, nn.Linear, nn.MultiheadAttention, *_RECURRENT)
_PRICED = (*_POOLS, *_ACTIVATIONS, *_NORMS, *_CONTRACTIONS, nn.Upsample)

# A layer that calls one of these pays twice, as in ptflops' published numbers.
_ONE_PER_INPUT = {
    getattr(functional, name)
    for name in (*_POOL_NAMES, "relu", "prelu", "elu", "relu6", "gelu", "silu", "softmax")
}
_ONE_PER_OUTPUT = {functional.interpolate, functional.upsample, torch.add, torch.mul}
_OPERATOR_METHODS = {Tensor.add, Tensor.mul}


def _is_deformable(module: nn.Module) -> bool:
    return any(cls.__name__ == "DeformConv2d" for cls in type(module).__mro__)


def is_priced(module: nn.Module) -> bool:
    return isinstance(module, _PRICED) or _is_deformable(module)


def _recurrent_extras(layer: Layer) -> int:
    """The element-wise work of the gates, and their biases."""
    module, steps = layer.module, layer.input.numel() // layer.input.shape[-1]
    gates = next(module.parameters()).shape[0] // module.hidden_size
    per_unit = {1: 1, 3: 7, 4: 10}[gates] + (2 * gates if module.bias else 0)
    directions = 2 if getattr(module, "bidirectional", False) else 1
    return steps * getattr(module, "num_layers", 1) * directions * per_unit * module.hidden_size


def _attention_extras(layer: Layer) -> int:
    """The work of scaling the queries, and of the softmax."""
    query, key = layer.args[:2]
    keys = key.shape[1 if layer.module.batch_first and key.ndim == 3 else 0]
    return query.numel() + query.numel() // query.shape[-1] * keys * layer.module.num_heads


def _extras(layer: Layer) -> int:
    """What ptflops counts for a layer beside its contractions and their bias."""
    module = layer.module
    if isinstance(module, (*_ACTIVATIONS, nn.Upsample)):
        return layer.output.numel()
    if isinstance(module, (*_POOLS, *_NORMS)):
        return layer.input.numel() * (2 if getattr(module, "affine", False) else 1)
    if isinstance(module, _RECURRENT):
        return _recurrent_extras(layer)
    if isinstance(module, nn.MultiheadAttention):
        return _attention_extras(layer)
    if _is_deformable(module):  # interpolating each tap, and modulating it
        taps = layer.output[:, 0].numel() * module.weight[0, 0].numel()
        return taps * (25 if len(tensors_in(layer.args)) > 2 else 24)
    return 0


class _Functionals(TorchFunctionMode):
    """Counts the element-wise functions that ptflops patches."""

    def __init__(self) -> None:
        super().__init__()
        self.total = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _ONE_PER_INPUT:
            self.total += (args[0] if args else kwargs["input"]).numel()
        elif func in _ONE_PER_OUTPUT or (func in _OPERATOR_METHODS and _is_call(sys._getframe(1))):
            self.total += result.numel()
        return result


def _is_call(frame: FrameType) -> bool:
    """Whether it runs `a.add(b)`, which ptflops counts, or `a + b`. A mode sees both alike."""
    return "CALL" in dis.opname[frame.f_code.co_code[frame.f_lasti]]


def count_layers(
    model: nn.Module,
    call: Call,
    ignored: Collection[type],
    hooks: Mapping[type, Callable[..., Any]],
    count_functional: bool,
) -> tuple[Counter[str], int]:
    """Each module's own count, and that of the element-wise functions."""
    by_module: Counter[str] = Counter()
    functionals = _Functionals()

    def hook_for(module: nn.Module) -> Any:
        return next((hooks[cls] for cls in type(module).__mro__ if cls in hooks), None)

    def visit(layer: Layer) -> None:
        module = layer.module
        if isinstance(module, tuple(ignored)):
            return
        if (hook := hook_for(module)) is not None:
            vars(module)["__flops__"] = 0  # where ptflops' hooks add their count
            hook(module, layer.args, layer.output)
            by_module[layer.name] += int(vars(module)["__flops__"])
        elif count_functional or is_priced(module):
            by_module[layer.name] += layer.macs + layer.bias + _extras(layer)

    walk(model, call, visit, lambda module: hook_for(module) is not None, functionals)
    return by_module, functionals.total if count_functional else 0


class _ByOperator(OpTracker):
    """Logs each kernel's cost under ptflops' name for it, from the user's hook if there is one."""

    whole_calls = False

    def __init__(self, ignored: Any, hooks: Any, unpriced: list[str], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ignored, self._hooks, self._unpriced = ignored, hooks, unpriced

    def kernel(self, kernel: KernelCall) -> Any:
        start, result = len(self._log), super().kernel(kernel)
        if kernel.operator.is_view:
            return result
        packet = getattr(kernel.operator.overload, "overloadpacket", kernel.operator.overload)
        is_users = packet in self._ignored or packet in self._hooks
        taken = self._log.take_back(start, lambda event: is_users or type(event) is not UncountedOp)
        macs = sum(event.cost.macs + event.cost.bias for event in taken if type(event) is CountedOp)
        if packet in self._ignored:
            macs = 0
        elif packet in self._hooks:
            outputs = result if isinstance(result, tuple) else (result,)
            macs = int(self._hooks[packet](kernel.args, outputs))
        elif not macs:
            self._unpriced.append(f"{packet} operation")
        if macs:
            self._log.add(CountedOp(self._pricing.place().module, Cost(str(packet), macs)))
        return result


def count_operators(
    model: nn.Module, call: Call, ignored: Collection[Any], hooks: Mapping[Any, Callable[..., int]]
) -> tuple[dict[str, Counter[str]], list[str]]:
    """Counts by operator for "Global" and each child, and the calls that counted nothing."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter, Global=Counter())
    unpriced: list[str] = []
    for event in record(model, call, partial(_ByOperator, ignored, hooks, unpriced)):
        if type(event) is CountedOp and event.cost.macs:
            for name in filter(None, ("Global", event.module.partition(".")[0])):
                counts[name][event.cost.operator] += event.cost.macs + event.cost.bias
    return counts, unpriced
