"""Records when each tensor's memory is allocated and freed in a run, and finds the peak."""

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from d2flops.recording.events import MemoryUse
from d2flops.torch_utils.objects import memory_of, stored_tensors


@dataclass(slots=True)
class _Block:
    """One storage, while it has one size. It is alive from step `start` to before step `end`."""

    size: int
    #: The module whose work made it.
    module: str
    start: int
    #: This process really holds it, unlike the tensors of which capacity mode has only shapes.
    is_real: bool
    end: int = -1  # until it is freed, or the run ends
    is_a_gradient: bool = False


def _size_of(memory: Any) -> int:
    return memory.nbytes() if isinstance(memory, torch.UntypedStorage) else 0


class Lifetimes:
    """Follows storages, so that views and in-place operators add nothing.

    A step is one operator, during which its inputs and its outputs are all alive.
    """

    def __init__(self, weights: Iterable[torch.Tensor], device: torch.device) -> None:
        self._device = device
        self._weights = {id(memory): memory for memory in self._memories(weights)}
        self._blocks: list[_Block] = []
        #: By the id of the storage, with a weak reference to it.
        self._alive: dict[int, tuple[_Block, Any]] = {}
        #: Its keys are the ids of the storages that were freed since the last step began.
        self._freed: dict[int, Any] = {}
        #: The running module at each step, and whether that is in the backward pass.
        self._steps = [("", False)]
        self._reusable: _Block | None = None
        self._first_decided_step: int | None = None
        #: The bytes of the living blocks that are real.
        self.real_bytes = 0

    def _memories(self, tensors: Iterable[torch.Tensor]) -> list[Any]:
        """Their storages on the model's device. Beside a GPU, the host's memory does not count."""
        stored = (part for tensor in tensors for part in stored_tensors(tensor))
        return [memory_of(tensor) for tensor in stored if tensor.device == self._device]

    def next_step(self, module: str, in_backward: bool) -> None:
        """Start a step, and end the blocks that were freed since the last one began."""
        now = len(self._steps)
        while self._freed:
            key, _ = self._freed.popitem()
            block = self._alive.pop(key)[0]
            self._end(block, now - 1 if block is self._reusable else now)
        self._reusable = None
        self._steps.append((module, in_backward))

    def _end(self, block: _Block, step: int) -> None:
        block.end = step
        self.real_bytes -= block.size if block.is_real else 0

    def saw(self, tensor: torch.Tensor, is_real: bool) -> None:
        """Note a tensor that this step reads or makes."""
        for memory in self._memories([tensor]):
            key, size = id(memory), _size_of(memory)
            if key in self._weights:
                continue
            if key in self._alive:
                block, reference = self._alive[key]
                if reference() is memory and block.size == size:
                    continue
                # It was resized, or it died within this step and its id is in use again.
                self._end(block, len(self._steps) - 1)
                self._freed.pop(key, None)
            block = _Block(size, self._steps[-1][0], len(self._steps) - 1, is_real)
            # The callback runs no Python code, where a Ctrl-C would be swallowed.
            self._alive[key] = block, weakref.ref(memory, partial(self._freed.__setitem__, key))
            self._blocks.append(block)
            self.real_bytes += size if is_real else 0

    def _block_of(self, memory: Any) -> _Block | None:
        return self._alive.get(id(memory), (None,))[0]

    def may_be_overwritten(self, tensor: torch.Tensor) -> None:
        """If the tensor is freed before the next step, count this step's output in its place."""
        self._reusable = self._block_of(memory_of(tensor))

    def values_have_decided(self) -> None:
        """Note that from this step on, sizes may depend on the pixels."""
        self._first_decided_step = self._first_decided_step or len(self._steps) - 1

    def peak(self, gradients: Iterable[torch.Tensor], largest_convolution: int) -> MemoryUse:
        """Sum the run up once it has ended. `gradients` are those that the parameters got."""
        self.next_step("", self._steps[-1][1])
        for block in filter(None, map(self._block_of, self._memories(gradients))):
            block.is_a_gradient = True
        for block, _ in self._alive.values():
            block.end = len(self._steps)
        weights = sum(map(_size_of, self._weights.values()))
        step, held = self._fullest(self._blocks)
        activations = [block for block in self._blocks if not block.is_a_gradient]
        return MemoryUse(
            peak=weights + _total(held),
            weights=weights,
            gradients=_total(block for block in held if block.is_a_gradient),
            fixed_peak=weights + _total(self._fullest(self._blocks, self._first_decided_step)[1]),
            module=self._steps[step][0],
            in_backward=self._steps[step][1],
            held=_by_module(block for block in held if not block.is_a_gradient),
            all_gradients=_total(block for block in self._blocks if block.is_a_gradient),
            most_held=_by_module(self._fullest(activations)[1]),
            largest_convolution=largest_convolution,
        )

    def _fullest(self, blocks: list[_Block], end: int | None = None) -> tuple[int, list[_Block]]:
        """The step before `end` at which these blocks take the most, and those alive then."""
        changes = [0] * (len(self._steps) + 1)
        for block in blocks:
            changes[block.start] += block.size
            changes[block.end] -= block.size
        totals = list(accumulate(changes[:end]))
        step = totals.index(max(totals))
        return step, [block for block in blocks if block.start <= step < block.end]


def _total(blocks: Iterable[_Block]) -> int:
    return sum(block.size for block in blocks)


def _by_module(blocks: Iterable[_Block]) -> tuple[tuple[str, int], ...]:
    sizes: Counter[str] = Counter()
    for block in blocks:
        sizes[block.module] += block.size
    return tuple(sorted((+sizes).items()))
