"""What passes between a recorder and a formula: a call's shapes go in, and its costs come out."""

from math import prod
from typing import Any, NamedTuple


class Shape(tuple[int, ...]):
    """A tensor's sizes."""

    requires_grad = False
    is_complex = False
    #: How many elements a sparse tensor stores; None for a dense one.
    stored: int | None = None

    @property
    def numel(self) -> int:
        """The number of elements, were it dense."""
        return prod(self)


class Record(NamedTuple):
    """One call, with a `Shape` in place of each tensor."""

    #: The arguments, in the order of the signature.
    inputs: tuple[Any, ...]
    #: The tensors that it returned.
    outputs: tuple[Shape, ...]
    #: The instance, when the call is to a module.
    module: Any = None


class Cost(NamedTuple):
    """The price of one operator call. A fused kernel has one for each of its stages."""

    operator: str
    macs: int = 0
    activations: int = 0
    #: fvcore's price for work that is not a contraction.
    other: int = 0
    #: Bias additions. No metric holds them; the tools in `d2flops.compat` count them.
    bias: int = 0
    #: MACs of the gradients, were the call back-propagated.
    backward: int = 0


class CountedOp(NamedTuple):
    """A cost, with the innermost module that incurred it."""

    module: str
    cost: Cost
    #: It belongs to the backward pass.
    backward: bool = False
    #: By then, something computed from the pixels had decided a shape or a branch.
    value_dependent: bool = False


class Unpriceable(Exception):  # noqa: N818
    """Shapes do not determine this call's cost, so it is reported as uncounted."""


def needs_grad(*values: Any) -> bool:
    return any(isinstance(value, Shape) and value.requires_grad for value in values)


def contraction(
    operator: str, macs: int, outputs: int, left: Any, right: Any, bias: Any = None
) -> Cost:
    """The cost of a product of two operands. The gradient of either costs as much again."""
    additions = outputs if isinstance(bias, Shape) else 0
    gradients = needs_grad(left) + needs_grad(right)
    return Cost(operator, macs, activations=outputs, bias=additions, backward=macs * gradients)
