"""A diagnosis as a tree of modules, each with the findings on the parameters under it."""

from collections import Counter
from typing import NamedTuple

from d2flops.anatomy import ancestors, children_of
from d2flops.results.diagnosis_data import Cause, DiagnosisData


class Node(NamedTuple):
    """A module, or a parameter if it has no children."""

    name: str
    children: "list[Node]"
    num_parameters: int
    #: How many of its parameters each finding has, by the finding's position.
    affected: Counter[int]
    #: The position of the finding that has all its parameters, if one does.
    only_finding: int | None
    #: It leads to a finding that deserves a look, which frozen parameters do not.
    is_open: bool


def parameter_tree(data: DiagnosisData) -> list[Node]:
    """The model's own parameters and its outermost modules, in the model's order."""
    finding_of = {name: n for n, one in enumerate(data.findings) for name in one.parameters}
    children = children_of(dict.fromkeys(a for name in data.names for a in ancestors(name)[::-1]))

    def node(path: str) -> Node:
        inner = list(map(node, children.get(path, ())))
        size = sum(child.num_parameters for child in inner) or 1
        own = Counter([finding_of[path]] if path in finding_of else [])
        affected = sum((child.affected for child in inner), own)
        only = next((number for number, count in affected.items() if count == size), None)
        is_notable = any(data.findings[number].cause is not Cause.FROZEN for number in affected)
        is_open = is_notable and only is None
        steps = path.split(".")
        name = ".".join(steps[-2 if steps[-1].isdigit() else -1 :])  # "0" would read as a count
        return Node(name, inner, size, affected, only, is_open)

    return node("").children
