"""Finding the line at which a forward pass cuts a parameter off from the loss.

A cut is a call such as `detach`, which takes a tensor that requires a gradient and returns none.
"""

import re
import sys
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from d2flops.results.diagnosis_data import Cut, CutKind
from d2flops.torch_utils.objects import memory_of
from d2flops.torch_utils.operators import flat_tensors
from d2flops.torch_utils.source_lines import SourceLine, running_line

# These functions take a shape or a dtype from their argument, and none of its values.
_NOT_A_USE = re.compile(r"new(_\w+)?|\w+_like|grad|is(nan|inf|finite)|backward|requires_grad_")
_SECOND_IS_A_TEMPLATE = re.compile(r"to|\w+_as")
_COMPARISON = re.compile(r"_*(eq|ne|[gl][et]|greater\w*|less\w*)_*")
_TO_PYTHON = frozenset({"item", "tolist", "numpy", "__array__", "__float__", "__int__"})


class CutTracer(TorchFunctionMode):
    """Records each cut, and which tensors come from it. `leaves` are the trainable parameters."""

    def __init__(self, leaves: Iterable[Tensor]) -> None:
        super().__init__()
        self._leaves = {id(leaf) for leaf in leaves}
        #: The ids of the leaves that some call computed with.
        self.used: set[int] = set()
        #: The backward pass recomputes checkpoints, whose cuts the forward pass did not show.
        self.in_backward = False
        # Each cut has one bit, so that an integer can stand for the set of cuts behind a tensor.
        self._bits: dict[Cut, int] = {}
        self._upstream: dict[Cut, list[Any]] = {}
        self._always_relevant = 0
        self._downstream = WeakIdKeyDictionary()
        self._gradients_off_at: SourceLine | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        had_gradients = torch.is_grad_enabled()
        result = func(*args, **(kwargs or {}))
        if had_gradients != torch.is_grad_enabled():
            self._gradients_off_at = running_line() if had_gradients else None
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        outputs = flat_tensors(args[:1] if name == "__setitem__" else [result])
        if (outputs or name in _TO_PYTHON) and not _NOT_A_USE.fullmatch(name):
            given = args[:1] if _SECOND_IS_A_TEMPLATE.fullmatch(name) else args
            self._record(name, flat_tensors((*given, *(kwargs or {}).values())), outputs)
        return result

    def _record(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self.used.update(self._leaves.intersection(map(id, inputs)))
        bits = self.feeding(inputs)
        sources = [tensor for tensor in inputs if tensor.requires_grad]
        if sources and not (torch.is_grad_enabled() and any(t.requires_grad for t in outputs)):
            cut = Cut(str(running_line()), *self._how(name), to_python=not outputs)
            bit = self._bits.setdefault(cut, 1 << len(self._bits))
            self._upstream.setdefault(cut, []).extend(t.grad_fn or t for t in sources)
            if self.in_backward:
                self._always_relevant |= bit
            bits |= bit
        for tensor in outputs if bits else ():
            self._downstream[memory_of(tensor)] = bits

    def _how(self, name: str) -> tuple[CutKind, str]:
        if torch.is_grad_enabled():
            if _COMPARISON.fullmatch(name):
                return CutKind.COMPARISON, ""
            return CutKind.FUNCTION, name.strip("_")
        reentrant = checkpoint.CheckpointFunction.forward.__code__
        if any(frame.f_code is reentrant for frame, _ in traceback.walk_stack(sys._getframe())):
            return CutKind.CHECKPOINT, ""
        return CutKind.NO_GRAD, str(self._gradients_off_at or "")

    def feeding(self, tensors: Iterable[Tensor]) -> int:
        """The cuts whose results went into these tensors, one bit each."""
        bits = 0
        for tensor in tensors:
            bits |= self._downstream.get(memory_of(tensor), 0)
        return bits

    def blame(self, losses: Iterable[Tensor], suspects: set[int]) -> dict[int, Cut]:
        """For each suspect leaf, the cut that kept it from the loss, if there was one."""
        reached = self.feeding(losses) | self._always_relevant
        cuts = [cut for cut, bit in self._bits.items() if bit & reached or cut.to_python]
        blamed: dict[int, Cut] = {}
        for cut in sorted(cuts, key=lambda cut: (cut.to_python, cut.kind is CutKind.CHECKPOINT)):
            if len(blamed) < len(suspects):
                for leaf in _leaves_behind(self._upstream[cut]) & suspects:
                    blamed.setdefault(leaf, cut)
        return blamed


def _leaves_behind(starts: list[Any]) -> set[int]:
    """The ids of the leaves that these tensors and autograd nodes were computed from."""
    leaves = {id(start) for start in starts if isinstance(start, Tensor)}
    pending = [start for start in starts if not isinstance(start, Tensor)]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if hasattr(node, "variable"):
            leaves.add(id(node.variable))
        earlier = {edge for edge, _ in node.next_functions if edge is not None} - seen
        seen |= earlier
        pending += earlier
    return leaves
