"""Following a tensor, to learn whether any visible operator computes with it."""

from collections.abc import Iterable
from typing import Any

import torch

from d2flops.torch_utils.objects import memory_of, tensors_in
from d2flops.torch_utils.operators import Operator, flat_tensors


class Watch:
    """A tensor and its copies, and whether anything has computed with them."""

    def __init__(self) -> None:
        self.read = False
        self.memories: dict[int, Any] = {}

    def explains(self, result: Any) -> bool:
        """Whether a visible operator read it, or it is simply returned as part of `result`."""
        return self.read or any(id(memory_of(t)) in self.memories for t in tensors_in(result))


class Watches:
    """The watches that are still waiting for their tensor to be read."""

    def __init__(self) -> None:
        #: By the id of each memory that they follow.
        self.by_key: dict[int, list[Watch]] = {}

    def start(self, tensor: torch.Tensor) -> Watch:
        watch = Watch()
        self._extend(watch, tensor)
        return watch

    def _extend(self, watch: Watch, tensor: torch.Tensor) -> None:
        memory = memory_of(tensor)
        if id(memory) not in watch.memories:
            watch.memories[id(memory)] = memory
            self.by_key.setdefault(id(memory), []).append(watch)

    def stop(self, watches: Iterable[Watch]) -> None:
        for watch in watches:
            for key in watch.memories.keys() & self.by_key.keys():
                self.by_key[key] = [other for other in self.by_key[key] if other is not watch]
                if not self.by_key[key]:
                    del self.by_key[key]

    def _was_read(self, watch: Watch) -> None:
        watch.read = True
        self.stop([watch])

    def note(
        self, operator: Operator, tensors: list[torch.Tensor], keys: list[int], result: Any
    ) -> None:
        """An operator has run on a watched tensor."""
        if operator.allocates:
            return
        # A product that outgrows both operands is the first half of a matmul written by hand.
        if operator.name == "aten::mul" and result.numel() > max(t.numel() for t in tensors):
            return
        for watch in [watch for key in keys for watch in self.by_key.get(key, ())]:
            if operator.copies:
                self._extend(watch, flat_tensors([result])[0])
            else:
                self._was_read(watch)

    def note_priced(self, inputs: Any) -> None:
        """A call that has a price has accounted for these inputs."""
        for tensor in tensors_in(inputs) if self.by_key else ():
            for watch in self.by_key.get(id(memory_of(tensor)), ()):
                self._was_read(watch)
