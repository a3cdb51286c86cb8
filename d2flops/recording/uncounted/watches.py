"""Follows a tensor, to learn whether any visible operator computes with it."""

from collections.abc import Iterable
from typing import Any

import torch

from d2flops.recording.calls import KernelCall
from d2flops.torch_utils.objects import memory_of, tensors_in
from d2flops.torch_utils.operators import flat_tensors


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
        #: By the id of each storage that they follow.
        self.by_id: dict[int, list[Watch]] = {}

    def start(self, tensor: torch.Tensor) -> Watch:
        watch = Watch()
        self._extend(watch, tensor)
        return watch

    def _extend(self, watch: Watch, tensor: torch.Tensor) -> None:
        memory = memory_of(tensor)
        if id(memory) not in watch.memories:
            watch.memories[id(memory)] = memory
            self.by_id.setdefault(id(memory), []).append(watch)

    def stop(self, watches: Iterable[Watch]) -> None:
        for watch in watches:
            for key in watch.memories.keys() & self.by_id.keys():
                self.by_id[key] = [other for other in self.by_id[key] if other is not watch]
                if not self.by_id[key]:
                    del self.by_id[key]

    def _was_read(self, watch: Watch) -> None:
        watch.read = True
        self.stop([watch])

    def saw_kernel(self, kernel: KernelCall, result: Any) -> None:
        """Note a kernel that ran on a watched tensor. A copy is watched in its turn."""
        operator, tensors = kernel.operator, kernel.tensors
        if operator.allocates:
            return
        # A product that outgrows both operands is the first half of a matmul written by hand.
        if operator.name == "aten::mul" and result.numel() > max(t.numel() for t in tensors):
            return
        for watch in [watch for key in kernel.storage_ids for watch in self.by_id.get(key, ())]:
            if operator.copies:
                self._extend(watch, flat_tensors([result])[0])
            else:
                self._was_read(watch)

    def saw_priced_call(self, inputs: Any) -> None:
        """Count the inputs of a call that has a formula as read."""
        for tensor in tensors_in(inputs) if self.by_id else ():
            for watch in self.by_id.get(id(memory_of(tensor)), ()):
                self._was_read(watch)
