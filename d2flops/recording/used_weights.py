"""Finds the parameters that a run never reads, such as a training-only head's in inference."""

from collections.abc import Iterable

from torch import Tensor

from d2flops.recording.events import Unused
from d2flops.recording.taint.weights import WeightStorages, byte_range
from d2flops.torch_utils.objects import memory_of


class UsedWeights:
    """Crosses off each parameter that a kernel reads, and each module that is called."""

    def __init__(self, weights: WeightStorages) -> None:
        self._unread = weights.parameters_by_storage.copy()
        self._unused = set(weights.names)

    def saw_call(self, module: str) -> None:
        self._unused.discard(module)

    def saw_operands(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if not (sharing := self._unread.get(storage_id := id(memory_of(tensor)))):
                continue
            if len(sharing) > 1:  # they are parts of one flat tensor
                start, end = byte_range(tensor)
                sharing = {
                    name: (a, b) for name, (a, b) in sharing.items() if a < end and start < b
                }
            else:
                del self._unread[storage_id]
            self._unused.difference_update(sharing)

    def saw_hidden_code(self, module: str, but: Iterable[str] = ()) -> None:
        """Take all in a module to be used, `but` for these names, as its work cannot be seen."""
        inside = {name for name in self._unused if name.startswith(f"{module}." if module else "")}
        self._unused -= inside.difference(but)

    def event(self) -> Unused:
        return Unused(frozenset(self._unused))
