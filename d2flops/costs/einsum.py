"""`einsum`, priced pair by pair in the order that torch contracts its operands."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from d2flops.costs.record import Cost, Record, Shape
from d2flops.costs.table import formula


class _Operand(NamedTuple):
    """A tensor of an einsum, with its size for each of its letters."""

    sizes: dict[str, int]
    requires_grad: bool


def _operand(term: str, shape: Shape) -> _Operand:
    before, _, after = term.partition("...")
    # Dimensions under an ellipsis line up from the right.
    hidden = [f".{place}" for place in range(len(shape) - len(before) - len(after), 0, -1)]
    return _Operand(dict(zip([*before, *hidden, *after], shape, strict=True)), shape.requires_grad)


def _output_labels(equation: str, operands: list[_Operand]) -> set[str]:
    terms, arrow, result = equation.partition("->")
    if not arrow:
        result = "..." + "".join(c for c in terms if c.isalpha() and terms.count(c) == 1)
    labels = {label for operand in operands for label in operand.sizes}
    return {c for c in labels if ("..." if c.startswith(".") else c) in result}


@formula("einsum")
def einsum(call: Record) -> Iterator[Cost]:
    equation, shapes, path = call.inputs[:3]
    equation = equation.replace(" ", "")
    terms = equation.partition("->")[0].split(",")
    operands = [_operand(term, shape) for term, shape in zip(terms, shapes, strict=True)]
    output = _output_labels(equation, operands)
    steps = iter(path or ())
    while len(operands) > 1:
        first, second = sorted((next(steps, 0), next(steps, 1)))
        right, left = operands.pop(second), operands.pop(first)
        needed = output.union(*(operand.sizes for operand in operands))
        kept, contracted = {}, []
        for label in left.sizes.keys() | right.sizes.keys():
            a, b = left.sizes.get(label), right.sizes.get(label)
            if label in needed:
                kept[label] = right.sizes.get(label, 1) if a in (None, 1) else left.sizes[label]
            elif a is not None and b is not None:
                contracted.append(min(a, b))
        if contracted:  # otherwise it is an element-wise or outer product
            outputs = prod(kept.values())
            macs = outputs * prod(contracted)
            gradients = left.requires_grad + right.requires_grad
            yield Cost("einsum", macs, outputs, backward=macs * gradients)
        result = _Operand(kept, left.requires_grad or right.requires_grad)
        operands.insert(len(operands) if path else 0, result)
