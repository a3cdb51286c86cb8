"""ptflops' `get_model_complexity_info`, with its arguments, units and numbers."""

import enum
import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sized
from functools import partial
from typing import Any, TextIO

from torch import nn

from d2flops.anatomy import ancestors
from d2flops.compat._layers import blank_input
from d2flops.compat._ptflops_backends import count_layers, count_operators, is_priced
from d2flops.errors import InputError
from d2flops.guard.model_guard import guarded
from d2flops.torch_utils.call import Call, require_module

__all__ = ["FLOPS_BACKEND", "flops_to_string", "get_model_complexity_info", "params_to_string"]


class FLOPS_BACKEND(enum.Enum):  # noqa: N801
    """Count by layer class, or by operator."""

    PYTORCH = "pytorch"
    ATEN = "aten"


def _scaled(
    count: float, units: str | None, scales: dict[str, float], precision: int
) -> str | None:
    unit = units or next((unit for unit, scale in scales.items() if count >= scale), None)
    return f"{round(count / scales[unit], precision)} {unit}" if unit in scales else None


def flops_to_string(flops: float, units: str | None = None, precision: int = 2) -> str:
    """Format a count as `4.13 GMac`. `units` is GMac, MMac or KMac; None picks one."""
    scales = {"GMac": 1e9, "MMac": 1e6, "KMac": 1e3}
    return _scaled(flops, units, scales, precision) or f"{flops} Mac"


def params_to_string(params_num: float, units: str | None = None, precision: int = 2) -> str:
    """Format a count as `25.56 M`. `units` is B, M or K; None picks one."""
    scales = {"B": 1e9, "M": 1e6, "K": 1e3} if units else {"M": 1e6, "k": 1e3}
    return _scaled(params_num, units, scales, precision) or str(params_num)


def _trainable(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.requires_grad)


def get_model_complexity_info(
    model: nn.Module,
    input_res: tuple[int, ...],
    print_per_layer_stat: bool = True,
    as_strings: bool = True,
    input_constructor: Callable[[Any], Any] | None = None,
    ost: TextIO | None = None,
    verbose: bool = False,
    ignore_modules: Collection[Any] = (),
    custom_modules_hooks: Mapping[Any, Any] | None = None,
    backend: str | enum.Enum = FLOPS_BACKEND.PYTORCH,
    flops_units: str | None = None,
    param_units: str | None = None,
    output_precision: int = 2,
    backend_specific_config: Mapping[str, Any] | None = None,
) -> tuple[Any, Any]:
    """`(macs, trainable parameters)`, or `(None, None)` with the cause printed if forward fails.

    A dict from `input_constructor(input_res)` becomes keywords; anything else is one argument.
    The ignore list and the hooks are keyed by module class, or for `aten` by operator.
    """
    require_module(model)
    backend = getattr(backend, "value", backend)  # of our enum, or of ptflops' own
    if backend not in ("pytorch", "aten"):
        raise InputError(f"Unknown backend {backend!r}. Use 'pytorch' or 'aten'.")
    given = input_constructor(input_res) if input_constructor else blank_input(model, input_res)
    call = Call(**given) if isinstance(given, dict) else Call(given)
    say, hooks = partial(print, file=ost), custom_modules_hooks or {}
    as_macs = partial(flops_to_string, units=flops_units, precision=output_precision)
    as_params = partial(params_to_string, units=param_units, precision=output_precision)
    try:
        if backend == "aten":
            counts, unpriced = count_operators(model, call, ignore_modules, hooks)
            macs = counts["Global"].total()
            table = partial(_operator_table, counts, as_macs)
        else:
            functional = (backend_specific_config or {}).get("count_functional", True)
            own, rest = count_layers(model, call, ignore_modules, hooks, functional)
            batch = len(given) if call.args and isinstance(given, Sized) and len(given) else 1
            macs, unpriced = (own.total() + rest) // batch, _unpriced_modules(model, own, hooks)
            table = partial(_layer_table, model, own, batch, macs, as_macs, as_params)
    except Exception as error:
        for stream in {ost or sys.stdout, sys.stdout}:
            print(f"Flops estimation failed: {type(error).__name__}: {error}", file=stream)
        return None, None
    for name in dict.fromkeys(unpriced) if verbose else ():
        say(f"Warning: {name} is treated as a zero-op.")
    if print_per_layer_stat:
        say(table())
    parameters = _trainable(model)
    return (as_macs(macs), as_params(parameters)) if as_strings else (macs, parameters)


def _unpriced_modules(model: nn.Module, own: Counter[str], hooks: Mapping[Any, Any]) -> list[str]:
    quiet = (nn.Sequential, nn.ModuleList, *hooks)
    return [
        f"module {type(module).__name__}"
        for name, module in model.named_modules()
        if not (own[name] or is_priced(module) or isinstance(module, quiet))
    ]


def _operator_table(counts: dict[str, Counter[str]], as_macs: Any) -> str:
    lines = [f"Total:{as_macs(counts['Global'].total())}"]
    for module, operators in counts.items():
        lines += [f"Module:  {module}", *(f"{op}: {as_macs(n)}" for op, n in operators.items()), ""]
    return "\n".join(lines)


def _layer_table(
    model: nn.Module, own: Counter[str], batch: int, total: int, as_macs: Any, as_params: Any
) -> str:
    """The model's `repr`, with each module's share ahead of its own settings."""
    within: Counter[str] = Counter()
    for name, count in own.items():
        within.update(dict.fromkeys(ancestors(name), count))
    all_parameters = max(_trainable(model), 1)
    with guarded(model, training=None):
        for name, module in model.named_modules():
            parameters, macs = _trainable(module), within[name] / batch
            text = (
                f"{as_params(parameters)}, {parameters / all_parameters:.3%} Params, "
                f"{as_macs(macs)}, {macs / max(total, 1):.3%} MACs, {module.extra_repr()}"
            )
            vars(module)["extra_repr"] = partial(str, text)
        return repr(model)
