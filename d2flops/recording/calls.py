"""The calls of modules and of kernels, as the tracker shows them to its helpers."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from d2flops.torch_utils.objects import memory_of
from d2flops.torch_utils.operators import Operator, flat_tensors


@dataclass(slots=True, eq=False)
class ModuleCall:
    """A call of a module that has not returned yet."""

    name: str
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


#: The running modules, outermost first. It is empty in most of a backward pass.
ModuleStack = list[ModuleCall]


class KernelCall:
    """A call of an operator that torch does not break down into other operators."""

    __slots__ = ("operator", "args", "kwargs", "tensors", "storage_ids")

    def __init__(self, operator: Operator, args: Any, kwargs: Any) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        #: The tensors among the arguments, and the id of each one's storage.
        self.tensors = flat_tensors((*args, *kwargs.values()) if kwargs else args)
        self.storage_ids = [id(memory_of(tensor)) for tensor in self.tensors]

    def run(self) -> Any:
        return self.operator.overload(*self.args, **self.kwargs)

    def bound(self) -> list[Any]:
        """The arguments in the order of the operator's schema, with defaults filled in."""
        return self.operator.bind(self.args, self.kwargs)

    def named(self) -> dict[str, Any]:
        """The arguments by their names in the operator's schema."""
        names = (argument.name for argument in self.operator.arguments)
        return dict(zip(names, self.bound(), strict=True))

    def written(self) -> list[Any]:
        """The tensors that the call overwrites."""
        return self.operator.written(self.args, self.kwargs) if self.operator.mutates else []
