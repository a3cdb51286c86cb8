"""Where a forward pass cuts the path from a parameter to the loss."""

import re
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from d2flops.torch_utils.objects import memory_of
from d2flops.torch_utils.operators import flat_tensors
from d2flops.torch_utils.source_lines import SourceLine, running_line

# These functions take a shape or a dtype from their argument, and none of its values.
_NOT_A_USE = re.compile(r"new(_\w+)?|\w+_like|grad|is(nan|inf|finite)|backward|requires_grad_")
_SECOND_IS_A_TEMPLATE = re.compile(r"to|\w+_as")
_COMPARISON = re.compile(r"_*(eq|ne|[gl][et]|greater\w*|less\w*)_*")
_TO_PYTHON = frozenset({"item", "tolist", "numpy", "__array__", "__float__", "__int__"})


class Cut(NamedTuple):
    """A place where a value lost its gradient."""

    line: SourceLine
    #: Completes "cut off from the loss ...".
    how: str
    #: The value left torch, so that there is no telling whether it reached the loss.
    to_python: bool = False


class CutTracer(TorchFunctionMode):
    """Notes each call that takes a tensor with a gradient and returns none, and what it feeds."""

    def __init__(self, leaves: Iterable[Tensor]) -> None:
        super().__init__()
        self._leaves = {id(leaf) for leaf in leaves}
        #: Ids of the leaves that some call computed with.
        self.used: set[int] = set()
        #: Checkpoints are being recomputed; what is cut now was hidden the first time.
        self.in_backward = False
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
            self._note(name, flat_tensors((*given, *(kwargs or {}).values())), outputs)
        return result

    def _note(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self.used.update(self._leaves.intersection(map(id, inputs)))
        bits = self.feeding(inputs)
        sources = [tensor for tensor in inputs if tensor.requires_grad]
        if sources and not (torch.is_grad_enabled() and any(t.requires_grad for t in outputs)):
            cut = Cut(running_line(), self._how(name), not outputs)
            bit = self._bits.setdefault(cut, 1 << len(self._bits))
            self._upstream.setdefault(cut, []).extend(t.grad_fn or t for t in sources)
            self._always_relevant |= bit * self.in_backward
            bits |= bit
        for tensor in outputs if bits else ():
            self._downstream[memory_of(tensor)] = bits

    def _how(self, name: str) -> str:
        if not torch.is_grad_enabled():
            if _in_reentrant_checkpoint():
                return _BY_CHECKPOINT
            entered = self._gradients_off_at
            return f"under `no_grad`, entered at {entered}," if entered else "under `no_grad`"
        return "by a comparison" if _COMPARISON.fullmatch(name) else f"by `{name.strip('_')}`"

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
        for cut in sorted(cuts, key=lambda cut: (cut.to_python, cut.how == _BY_CHECKPOINT)):
            if len(blamed) < len(suspects):
                for leaf in _leaves_behind(self._upstream[cut]) & suspects:
                    blamed.setdefault(leaf, cut)
        return blamed


_BY_CHECKPOINT = "by a reentrant checkpoint that no gradient passes through"


def _in_reentrant_checkpoint() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not checkpoint.CheckpointFunction.forward.__code__:
        frame = frame.f_back
    return frame is not None


def _leaves_behind(starts: list[Any]) -> set[int]:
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
