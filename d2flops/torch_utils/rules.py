"""Rules: the prices that users register for operators, autograd functions and modules."""

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from d2flops.costs import FORMULAS, Cost, Formula, Record
from d2flops.costs.free import is_free
from d2flops.costs.record import needs_grad
from d2flops.errors import InputError
from d2flops.torch_utils import private

Rule = Callable[[Record], int]

_BY_CLASS: dict[type, Formula] = {}
#: The names of all that this process has registered a rule for.
REGISTERED: list[str] = []


def register_rule(target: Any, rule: Rule | None = None, *, backward: Rule | None = None) -> Any:
    """Price an operator, an autograd function or a module class from shapes.

    `rule(call)` returns the MACs of one call. `call.inputs` holds the arguments in the order of
    the signature and `call.outputs` the tensors returned, with a tuple of sizes in place of each
    tensor; `call.module` is the instance of a module class. Whatever runs inside the target is
    not counted again. Without `rule`, this is a decorator::

        @d2flops.register_rule(FusedLinear)
        def fused_linear(call):
            return math.prod(call.outputs[0]) * call.inputs[0][-1]

    `backward(call)` gives the MACs of the gradients. By default they cost as much as the call for
    each input or parameter that needs one, and at most twice as much.
    """
    key: Any
    if isinstance(target, type) and issubclass(target, nn.Module | torch.autograd.Function):
        key, label = target, target.__name__
    else:
        key = _operator_name(target)
        label = key.partition("::")[2]

    def register(rule: Rule) -> Rule:
        if not callable(rule):
            raise InputError(f"The rule for {label} must be a function of one argument, the call.")
        formulas = FORMULAS if isinstance(key, str) else _BY_CLASS
        formulas[key] = _formula(label, rule, backward)
        if label not in REGISTERED:
            REGISTERED.append(label)
        return rule

    return register if rule is None else register(rule)


def _operator_name(target: Any) -> str:
    if isinstance(target, str) and "::" in target:
        return target
    if isinstance(target, private.OperatorPacket):
        return private.packet_name(target)
    overload = getattr(target, "_opoverload", target)  # what `torch.library.custom_op` returns
    if isinstance(overload, private.OperatorOverload):
        return str(private.schema(overload).name)
    raise InputError(
        f"Cannot register a rule for {target!r}. Pass a module class, an autograd.Function "
        "class, an operator from torch.ops, or an operator's name such as 'mylib::my_op'."
    )


def _formula(label: str, rule: Rule, backward: Rule | None) -> Formula:
    """A user's rule, which returns MACs, in the form of a built-in formula, which yields costs."""

    def checked(macs: Any) -> int:
        if isinstance(macs, float) and macs.is_integer():
            macs = int(macs)
        if not hasattr(macs, "__index__") or macs < 0:
            raise InputError(f"The rule for {label} returned {macs!r}. Return MACs as an int >= 0.")
        return operator.index(macs)

    def price(call: Record) -> Iterator[Cost]:
        macs = checked(rule(call))
        if backward is not None:
            gradients = checked(backward(call))
        else:
            operands = sum(map(needs_grad, call.inputs))
            if call.module is not None:
                operands += any(weight.requires_grad for weight in call.module.parameters())
            gradients = macs * min(operands, 2)
        outputs = call.outputs[0].numel if macs and call.outputs else 0
        yield Cost(label, macs, outputs, backward=gradients)

    return price


def rule_for_class(cls: type) -> Formula | None:
    """The rule of a module or autograd function class, or of its nearest base that has one."""
    for base in cls.__mro__ if _BY_CLASS else ():
        if base in _BY_CLASS:
            return _BY_CLASS[base]
    return None


def function_name(cls: type) -> str:
    return f"autograd::{cls.__name__}"


def function_formula(cls: type) -> Formula | None:
    """An autograd function's rule or built-in formula. A free one's yields no cost. Else None."""
    name = function_name(cls)
    return rule_for_class(cls) or FORMULAS.get(name) or ((lambda _: ()) if is_free(name) else None)


def in_signature_order(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """A call's arguments by position, with defaults, so a rule need not care how they came."""
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return [*args, *kwargs.values()]
    bound.apply_defaults()
    return [*bound.args, *bound.kwargs.values()]
