"""Following which tensors of a run would be on the GPU, although the run may be on a CPU.

The weights and the inputs would be, and so would all that is computed from them. A tensor that is
made without naming a device stays on the host, where its operators launch no kernel.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from d2flops.passes.gpu.traffic import bytes_of
from d2flops.recording.taint.table import StorageTable, Taint, TaintTable
from d2flops.torch_utils.objects import memory_of
from d2flops.torch_utils.operators import flat_tensors
from d2flops.torch_utils.source_lines import is_the_models

_GPU = torch.device("cuda", 0)
_DEVICE = Tensor.device.__get__  # type: ignore[attr-defined]
_MOVES = (Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type_as)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_TO_PYTHON = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


class Placement(TorchFunctionMode):
    """Sees each torch function first. It calls `wait` with the bytes of a copy to or from the GPU.

    `saw_unlisted` gets a function that made a tensor without any kernel, as capacity mode's
    shortcuts do. If it `claims_cuda`, the model's own code reads "cuda" as a tensor's device, and
    so takes the branches that it has for a GPU.
    """

    def __init__(
        self,
        on_gpu: StorageTable[bool],
        taints: TaintTable,
        wait: Callable[[int], None],
        saw_unlisted: Callable[[str, list[Tensor], list[Tensor]], None],
        claims_cuda: bool,
    ) -> None:
        super().__init__()
        self._taints, self._wait, self._saw_unlisted = taints, wait, saw_unlisted
        self._claims_cuda, self._on_gpu = claims_cuda, on_gpu
        #: Where the running function makes its new tensors. Outside any, that is the GPU.
        self.makes_on_gpu = True
        #: The running function's operators are not those that it has on a GPU.
        self.hides_operators = False

    def is_on_gpu(self, tensor: Tensor) -> bool:
        known = self._on_gpu.of(tensor)
        return self._taints.of(tensor) is not None if known is None else known

    def put(self, tensors: list[Tensor], on_gpu: bool) -> None:
        for tensor in tensors:
            self._on_gpu.set(tensor, on_gpu)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == _DEVICE:
            is_claimed = self._claims_cuda and is_the_models(sys._getframe(1))
            return _GPU if is_claimed and self.is_on_gpu(args[0]) else func(*args)
        operands = flat_tensors((*args, *kwargs.values()))
        source = any(map(self.is_on_gpu, operands[:1] if func in _MOVES else operands))
        target = self._target(func, args, kwargs, source)
        if func in _FROM_DATA:
            data = args[-1] if args else kwargs["data"]
            source = isinstance(data, Tensor) and self.is_on_gpu(data)
        self.makes_on_gpu = target
        is_copying = source != target and func in (*_MOVES, *_FROM_DATA, *_TO_PYTHON)
        # Given the number of classes, only a CPU reads the labels to check them.
        is_one_hot = func is functional.one_hot and [*args, *kwargs.values(), -1][1] != -1
        self.hides_operators = is_copying or is_one_hot
        try:
            result = func(*args, **kwargs)
            if is_copying:
                return self._copied(result, operands, target, kwargs.get("non_blocking", False))
        finally:
            self.makes_on_gpu, self.hides_operators = True, False
        made = [one for one in flat_tensors([result]) if self._on_gpu.of(one) is None]
        if made and target and not _share_memory(made, operands):
            self._saw_unlisted(getattr(func, "__name__", ""), operands, made)
        return result

    def _target(self, func: Any, args: Any, kwargs: Any, source: bool) -> bool:
        """Whether the result is on the GPU.

        A model on the CPU has stored that as its device, so only the word "cpu" means the host.
        """
        if func is Tensor.cpu or func in _TO_PYTHON:
            return False
        for value in (kwargs.get("device"), *(args[1:2] if func in _MOVES else ())):
            if isinstance(value, Tensor):
                return self.is_on_gpu(value)
            if isinstance(value, str | int | torch.device):
                return value != "cpu"
        return source or func is Tensor.cuda

    def _copied(self, result: Any, operands: list[Tensor], to_gpu: bool, is_async: bool) -> Any:
        if isinstance(result, Tensor):
            if _share_memory([result], operands):  # on a CPU the move did nothing
                result = result.clone()
                if self._taints.of(operands[0]) is Taint.DISTINCT:  # it keeps a loop short
                    self._taints.set(result, Taint.DISTINCT)
            self.put([result], to_gpu)
        if not is_async:
            copied = [result] if isinstance(result, Tensor) else operands[:1]
            self._wait(sum(map(bytes_of, copied)))
        return result


def _share_memory(some: list[Tensor], others: list[Tensor]) -> bool:
    return not {id(memory_of(one)) for one in some}.isdisjoint(id(memory_of(o)) for o in others)
