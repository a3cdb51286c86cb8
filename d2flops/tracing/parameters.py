"""fvcore's parameter counts, with a table that keeps its indentation under any tabulate."""

from fvcore.nn import parameter_count
from tabulate import tabulate
from torch import nn

__all__ = ["parameter_count", "parameter_count_table"]

_INDENT = "\N{OPEN BOX}"  # tabulate strips real spaces


def _abbreviated(count: int) -> str:
    for unit, size in (("G", 1e9), ("M", 1e6), ("K", 1e3)):
        if count > size / 10:
            return f"{count / size:.1f}{unit}"
    return str(count)


def parameter_count_table(model: nn.Module, max_depth: int = 3) -> str:
    """A Markdown table of each module's parameter count and each parameter's shape."""
    counts = parameter_count(model)
    shapes = {name: str(tuple(weight.shape)) for name, weight in model.named_parameters()}
    rows = [("model", _abbreviated(counts.pop("", 0)))]
    for name, count in counts.items():  # a module comes just before what it holds
        depth = name.count(".") + 1
        if depth <= max_depth:
            indent = _INDENT * depth
            rows.append((indent + name, indent + (shapes.get(name) or _abbreviated(count))))
    table = tabulate(rows, ["name", "#elements or shape"], "pipe", disable_numparse=True)
    return table.replace(_INDENT, " ")
