"""Notices work that torch's dispatcher never shows, so that it is named and not counted as 0.

Extensions, NumPy and other threads leave traces: an operand that no visible operator read, or a
result that none wrote.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from d2flops.costs import CountedOp
from d2flops.recording.calls import KernelCall, ModuleCall, ModuleStack
from d2flops.recording.events import Event, EventLog, UncountedOp, is_work
from d2flops.recording.taint.pixels import is_an_image
from d2flops.recording.taint.table import StorageTable
from d2flops.recording.taint.weights import WeightStorages, is_matrix
from d2flops.torch_utils.objects import memory_of, tensors_in
from d2flops.torch_utils.operators import flat_tensors


class _Watch:
    """A tensor and its copies, and whether any visible operator has computed with them."""

    def __init__(self) -> None:
        self.read = False
        self.memories: dict[int, Any] = {}

    def explains(self, result: Any) -> bool:
        """Whether a visible operator read it, or it is simply returned as part of `result`."""
        return self.read or any(id(memory_of(t)) in self.memories for t in tensors_in(result))


class _Watches:
    """The watches that are still waiting for their tensor to be read."""

    def __init__(self) -> None:
        #: By the id of each storage that they follow.
        self.by_id: dict[int, list[_Watch]] = {}

    def start(self, tensor: torch.Tensor) -> _Watch:
        watch = _Watch()
        self._extend(watch, tensor)
        return watch

    def _extend(self, watch: _Watch, tensor: torch.Tensor) -> None:
        memory = memory_of(tensor)
        if id(memory) not in watch.memories:
            watch.memories[id(memory)] = memory
            self.by_id.setdefault(id(memory), []).append(watch)

    def stop(self, watches: Iterable[_Watch]) -> None:
        for watch in watches:
            for key in watch.memories.keys() & self.by_id.keys():
                self.by_id[key] = [other for other in self.by_id[key] if other is not watch]
                if not self.by_id[key]:
                    del self.by_id[key]

    def _was_read(self, watch: _Watch) -> None:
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


@dataclass
class _Extension:
    """What has been seen of a running autograd function or C++ operator."""

    allocated: bool = False
    #: It handed a matrix to outside code, or used memory that no visible operator wrote.
    hid_work: bool = False


class HiddenWork:
    """Runs modules and extensions, and says whether each did work out of sight."""

    def __init__(self, log: EventLog, modules: ModuleStack, weights: WeightStorages) -> None:
        self._log, self._modules, self._weights = log, modules, weights
        self._watches = _Watches()
        #: The running modules that have handed a weight matrix to NumPy or to a raw pointer.
        self._exporters: set[ModuleCall] = set()
        self._extensions: list[_Extension] = []
        #: Memory that a running extension allocated, and that no visible operator has written.
        self._unwritten = StorageTable[bool]()
        #: The module that handed the pixels to another library, before any counted work.
        self._outside: UncountedOp | None = None
        #: They left as an image, and no kernel has had an image since.
        self._image_is_away = False

    def saw_kernel(self, kernel: KernelCall, result: Any) -> None:
        operator, ids = kernel.operator, kernel.storage_ids
        if not self._watches.by_id.keys().isdisjoint(ids):
            self._watches.saw_kernel(kernel, result)
        if self._image_is_away and not self._log.contractions:
            self._image_is_away = not any(map(self._is_the_image, kernel.tensors))
        if not self._extensions:
            return
        extension = self._extensions[-1]
        if operator.allocates:
            extension.allocated = True
            if operator.leaves_uninitialised and result.numel() > 1:
                self._unwritten.set(result, True)
        elif self._unwritten.has_any(ids):
            for target in kernel.written():
                self._unwritten.forget(id(memory_of(target)))
            extension.hid_work |= self._unwritten.has_any(ids)

    def _pop_unwritten(self, value: Any) -> bool:
        """Stop following these tensors, and return whether any was never visibly written."""
        ids = [id(memory_of(t)) for t in tensors_in(value)] if self._unwritten.by_id else []
        found = self._unwritten.has_any(ids)
        for storage_id in ids:
            self._unwritten.forget(storage_id)
        return found

    def saw_export(self, tensor: torch.Tensor, is_from_weights: bool) -> None:
        """Note that a tensor goes to NumPy, to a list or to a raw pointer."""
        is_a_weight = is_from_weights or id(memory_of(tensor)) in self._weights.matrix_ids
        if self._modules and is_a_weight and is_matrix(tensor):
            self._exporters.add(self._modules[-1])
        if self._extensions and tensor.is_floating_point() and is_matrix(tensor):
            self._extensions[-1].hid_work = True

    def _is_the_image(self, tensor: torch.Tensor) -> bool:
        is_a_weight = id(memory_of(tensor)) in self._weights.matrix_ids
        return is_an_image(tensor) and tensor.shape[-3] in (1, 3) and not is_a_weight

    def saw_pixels_leave(self, as_an_image: bool) -> None:
        if self._modules and not (self._log.contractions or self._outside):
            call = self._modules[-1]
            self._outside = UncountedOp(call.name, type(call.module).__name__)
            self._image_is_away = as_an_image

    def log_work_outside_torch(self) -> None:
        """At a run's end, log a network that another library, such as ONNX Runtime, has run.

        The pixels left only to be prepared, if they came back as they were for torch to work on.
        """
        if self._outside and (self._image_is_away or not self._log.contractions):
            if not any(type(event) is UncountedOp for event in self._log.since(0)):
                self._log.add(self._outside)

    @contextmanager
    def priced_call(self, inputs: Any) -> Iterator[None]:
        """Wrap a call that has a formula, which accounts for its inputs and all that it hides."""
        self._watches.saw_priced_call(inputs)
        self._pop_unwritten(inputs)
        outer, outside, self._extensions = self._extensions, self._outside, []
        try:
            yield
        finally:
            self._extensions, self._outside = outer, outside

    def saw_other_thread(self, name: str, module: nn.Module) -> None:
        """Log a layer as uncounted that runs in another thread, which torch's modes miss."""
        if self._weights.own_matrices[id(module)]:
            self._log.add(UncountedOp(name, type(module).__name__))

    def run_extension(self, inputs: list[Any], run: Callable[[], Any]) -> tuple[Any, bool]:
        """The result of an autograd function or a C++ operator, and whether it hid work."""
        operands = [t for t in flat_tensors(inputs) if t.is_floating_point() and t.numel() > 1]
        if not operands:
            return run(), False
        largest, start, extension = max(operands, key=torch.numel), len(self._log), _Extension()
        matrices = [tensor for tensor in operands if is_matrix(tensor)]
        watches = [self._watches.start(tensor) for tensor in (largest, *matrices)]
        self._extensions.append(extension)
        try:
            result = run()
        finally:
            self._extensions.pop()
            self._watches.stop(watches)
        largest_was_read, *others_were_read = (watch.explains(result) for watch in watches)
        return result, (
            self._pop_unwritten(result)
            or extension.hid_work
            or (not largest_was_read and not self._log.has_work_since(start))
            # An operand may be unread because it is only saved for the backward pass. With a
            # buffer to write to, a hidden kernel is the likelier cause.
            or (extension.allocated and not all(others_were_read))
        )

    def run_backward(self, run: Callable[[], Any]) -> tuple[Any, bool]:
        """As `run_extension`, for a backward pass, which may rightly leave a gradient unread."""
        self._extensions.append(extension := _Extension())
        try:
            result = run()
        finally:
            self._extensions.pop()
        return result, self._pop_unwritten(result) or extension.hid_work

    def run_module(self, call: ModuleCall, run: Callable[[], Any]) -> tuple[Any, bool]:
        """The result of a module, and whether it hid work."""
        if not call.name and tensors_in((call.args, call.kwargs), np.ndarray):
            self.saw_pixels_leave(as_an_image=False)
        start = len(self._log)
        watches = list(map(self._watches.start, self._weights.own_matrices[id(call.module)]))
        try:
            result = run()
        finally:
            self._watches.stop(watches)
        if call in self._exporters:
            self._exporters.remove(call)
            return result, not any(_is_own_work(e, call) for e in self._log.since(start))
        if all(watch.explains(result) for watch in watches) or self._log.has_work_since(start):
            return result, False
        # A layer may rightly skip its weights when it is given nothing.
        return result, all(tensor.numel() for tensor in tensors_in((call.args, call.kwargs)))


def _is_own_work(event: Event, call: ModuleCall) -> bool:
    return is_work(event) and (type(event) is not CountedOp or event.module == call.name)
