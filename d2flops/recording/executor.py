"""Measured mode: runs operators for real, and taints each tensor that is computed from the pixels.

The taints show when the pixels first decide a shape or a branch. Later work is value-dependent.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from d2flops.recording.calls import KernelCall, ModuleStack
from d2flops.recording.events import EventLog
from d2flops.recording.taint.decisions import INDEXING, Decisions, Infinities, may_be_filtered
from d2flops.recording.taint.pixels import PixelInputs
from d2flops.recording.taint.table import StorageTable, Taint, TaintTable
from d2flops.recording.taint.weights import WeightStorages
from d2flops.torch_utils.call import Call
from d2flops.torch_utils.objects import Path, map_tensors, memory_of, private_copy, tensors_in
from d2flops.torch_utils.operators import MASK_TYPES, flat_tensors, is_named_like_nms

#: Called as `handler(function, args, kwargs)`, in place of a torch function.
Handler = Callable[[Any, Any, Any], Any]


class Executor:
    """Runs the operators of one run, and holds that run's state. Capacity mode has a subclass."""

    #: Whether a training step has its backward pass.
    runs_backward = True

    def __init__(self, taints: TaintTable | None = None) -> None:
        self.taints = taints or TaintTable()
        self.log, self.modules = EventLog(), ModuleStack()
        self.decisions = Decisions(self.log)
        self.infinities = Infinities(self.taints)
        #: How many channels each input image has.
        self.input_channels: set[int] = set()
        #: How many planes of H x W pixels they have in all.
        self.input_planes = 0
        self._weight_ids: set[int] = set()
        #: The copies that autocast, or the model, has made of weight matrices.
        self._cast_weights = StorageTable[bool]()
        #: The tainted tensors whose raw pointers were taken since the last priced operator.
        self._pointed_at: list[Tensor] = []

    def begin(self, call: Call, pixels: PixelInputs, weights: WeightStorages) -> Call:
        """Return a copy of the inputs that the model may change, with the pixels tainted."""
        self._weight_ids = weights.matrix_parameter_ids

        def convert(tensor: Tensor, path: Path) -> Tensor:
            if not pixels.holds_pixels(tensor, path):
                return private_copy(tensor)
            self.decisions.pixels_untracked = False
            if tensor.ndim >= 3 and not tensor.is_nested:
                self.input_channels.add(tensor.shape[-3])
                self.input_planes += tensor.shape[:-2].numel()
            return self._tainted_copy(tensor)

        args, kwargs = map_tensors((call.args, call.kwargs), convert)
        return Call(*args, **kwargs)

    def _tainted_copy(self, tensor: Tensor) -> Tensor:
        copy = private_copy(tensor)
        self.taints.set(copy, Taint.UNKNOWN)
        return copy

    def seed_gradient(self, output: Tensor) -> Tensor:
        """The gradient that the backward pass starts from, for one output of the model."""
        return torch.ones_like(output)

    def end(self) -> None:
        """Clean up, once the run is over and the model is restored."""
        self.taints.by_id.clear()

    # ---- kernels

    def run(self, kernel: KernelCall) -> Any:
        """Run a kernel, and pass the taint of its operands on to its results."""
        operator, result = kernel.operator, kernel.run()
        if operator.allocates:
            return self._allocated(kernel, result)
        if self._touches_pixels(kernel):
            outputs = flat_tensors([result])
            if operator.name == "aten::_pack_padded_sequence":
                del outputs[1:]  # the batch sizes follow from the lengths
                self.decisions.decided |= self.taints.of(kernel.args[1]) is not None
            for output in outputs:
                self.taints.set(output, Taint.UNKNOWN)
            if operator.decides and not self.decisions.decided:
                self.decisions.decided = self._is_decision(operator.name, kernel.args)
        return result

    def saw_cast(self, kernel: KernelCall, result: Tensor) -> None:
        if kernel.storage_ids[0] in self._weight_ids:
            self._cast_weights.set(result, True)

    def _touches_pixels(self, kernel: KernelCall) -> bool:
        """Whether its results are tainted. Those of a layer with weights always are."""
        ids = kernel.storage_ids
        if kernel.operator.formula is None:
            return self.taints.has_any(ids)
        self._pointed_at.clear()
        has_weights = not self._weight_ids.isdisjoint(ids) or self._cast_weights.has_any(ids)
        return has_weights or self.decisions.pixels_untracked or self.taints.has_any(ids)

    def _is_decision(self, name: str, args: Any) -> bool:
        """Whether tainted values set this call's output shape, or went to Python code."""
        if name == "aten::index":
            masks = (index for index in flat_tensors(args[1:]) if index.dtype in MASK_TYPES)
            return any(map(self.taints.of, masks))
        return name != "aten::_local_scalar_dense" or not self.decisions.read_as_an_index()

    def _allocated(self, kernel: KernelCall, result: Any) -> Any:
        """Taint empty memory that is made right after a raw pointer was taken: C++ will fill it."""
        if self._pointed_at and kernel.operator.leaves_uninitialised:
            self.inherit_taint(result, self._pointed_at.copy())
        return result

    # ---- extensions: autograd functions and C++ operators, whose work torch may not see

    def run_extension(self, name: str, run: Callable[[], Any], inputs: Any, context: Any) -> Any:
        """Return `run()`. `context` is the `ctx` of an autograd function, or None."""
        result = run()
        if is_named_like_nms(name) and self._any_tainted(inputs):
            self.decisions.decided = True
        return result

    def run_extension_backward(self, name: str, run: Callable[[], Any], context: Any) -> Any:
        return run()

    def _any_tainted(self, value: Any) -> bool:
        return any(map(self.taints.of, tensors_in(value)))

    def inherit_taint(self, result: Any, inputs: Any) -> None:
        """Taint `result` if `inputs` are tainted, since code that we cannot see connects them."""
        self._pointed_at.clear()
        if self.decisions.pixels_untracked or self._any_tainted(inputs):
            given = {id(memory_of(tensor)) for tensor in tensors_in(inputs)}
            for tensor in tensors_in(result):
                if id(memory_of(tensor)) not in given and not self.taints.of(tensor):
                    self.taints.set(tensor, Taint.UNKNOWN)
                    self._saw_hidden_result(tensor, inputs)

    def _saw_hidden_result(self, result: Tensor, inputs: Any) -> None:
        """If the hidden code that made `result` is a filter, the pixels have decided a shape."""
        self.decisions.decided |= may_be_filtered(result, inputs)

    # ---- torch functions that reach values in ways that the dispatcher does not show

    def handlers(self) -> dict[Any, Handler]:
        """What to call in place of each of those functions."""
        finiteness = torch.isnan, torch.isinf, torch.isfinite
        finiteness_methods = Tensor.isnan, Tensor.isinf, Tensor.isfinite
        return {
            **dict.fromkeys((Tensor.tolist, Tensor.numpy, Tensor.__array__), self._export),
            **dict.fromkeys((torch.tensor_split, Tensor.tensor_split), self._tensor_split),
            **dict.fromkeys((torch.tensor, torch.as_tensor, Tensor.new_tensor), self._from_list),
            **dict.fromkeys((*finiteness, *finiteness_methods), self._test_finiteness),
            **dict.fromkeys(INDEXING, self._index),
            Tensor.data_ptr: self._data_ptr,
            Tensor.__dlpack__: self._dlpack,
            Tensor.__deepcopy__: self._deepcopy,
        }

    def _export(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Python code may branch on a list or an array, and an array may return untainted."""
        if self.taints.of(args[0]):
            self.decisions.decided = True
            self.decisions.pixels_untracked |= function is not Tensor.tolist
        return function(*args, **kwargs)

    def _data_ptr(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self.taints.of(args[0]):
            self.decisions.pixels_untracked = True
            self._pointed_at.append(args[0])
        return function(*args, **kwargs)

    def _dlpack(self, function: Any, args: Any, kwargs: Any) -> Any:
        """DLPack gives another library the values, and it may branch on them."""
        self.decisions.decided |= self.taints.of(args[0]) is not None
        return self._data_ptr(function, args, kwargs)

    def _tensor_split(self, function: Any, args: Any, kwargs: Any) -> Any:
        """`tensor_split` reads its indices straight from memory."""
        if len(args) > 1 and isinstance(args[1], Tensor) and self.taints.of(args[1]):
            args = (args[0], self._export(Tensor.tolist, args[1:2], {}), *args[2:])
        return function(*args, **kwargs)

    def _index(self, function: Any, args: Any, kwargs: Any) -> Any:
        """`table[i]` reads a tainted `i` as a plain int, and so would give an untainted view."""
        before = self.decisions.indices_read
        result = self.decisions.run_reading(function, args, kwargs)
        picked = args[0] if result is None else result
        if self.decisions.indices_read > before and not self.taints.of(picked):
            self._taint_indexed(picked, was_written=result is None)
        return result

    def _taint_indexed(self, tensor: Tensor, was_written: bool) -> None:
        self.taints.set(tensor, Taint.UNKNOWN)

    def _from_list(self, function: Any, args: Any, kwargs: Any) -> Any:
        """`torch.tensor([x, y])` reads its elements straight from memory."""
        result = function(*args, **kwargs)
        data = args[-1] if args else None
        if isinstance(data, list | tuple) and self._any_tainted(data):
            self.taints.set(result, Taint.UNKNOWN)
        return result

    def _deepcopy(self, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if self.taints.of(args[0]):
            self.taints.set(result, Taint.UNKNOWN)
        return result

    def _test_finiteness(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A check for NaN guards against divergence; it does not make cost depend on the image."""
        result = function(*args, **kwargs)
        if not self.infinities.are_in(args[0] if args else kwargs["input"]):
            self.taints.forget(id(memory_of(result)))
        return result
