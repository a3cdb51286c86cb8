"""Measured mode: operators run for real, and we note when the pixels first decide anything."""

from collections.abc import Callable
from collections.abc import Set as AbstractSet
from typing import Any

import torch
from torch import Tensor

from d2flops.recording.calls import Scopes
from d2flops.recording.event_log import EventLog
from d2flops.recording.taint.decisions import INDEXING, MASK_TYPES, Decisions
from d2flops.recording.taint.infinities import Infinities
from d2flops.recording.taint.pixels import PixelInputs
from d2flops.recording.taint.table import Taint, TaintTable
from d2flops.recording.taint.weight_storages import WeightStorages
from d2flops.recording.uncounted.hidden_filters import may_be_filtered
from d2flops.torch_utils.call import Call
from d2flops.torch_utils.objects import Path, map_tensors, memory_of, private_copy, tensors_in
from d2flops.torch_utils.operators import Operator, flat_tensors, is_named_like_nms

#: Called as `handler(function, args, kwargs)`, in place of a torch function.
Handler = Callable[[Any, Any, Any], Any]


class Measured:
    """Carries out the operators of one run. Capacity mode overrides how."""

    def __init__(self, taints: TaintTable | None = None) -> None:
        self.taints = taints or TaintTable()
        self.event_log, self.scopes = EventLog(), Scopes()
        self.decisions = Decisions(self.event_log)
        self.infinities = Infinities(self.taints)
        #: Real tensors were taken as unknown, because memory was scarce.
        self.has_spared_memory = False
        #: How many channels each input image has.
        self.input_channels: set[int] = set()
        self._weight_keys: AbstractSet[int] = frozenset()
        #: The marked tensors whose raw pointers were taken since the last priced operator.
        self._pointed_at: list[Tensor] = []

    def handlers(self) -> dict[Any, Handler]:
        """For the torch functions that reach values in ways that the dispatcher does not show."""
        return {
            **dict.fromkeys((Tensor.tolist, Tensor.numpy, Tensor.__array__), self._export),
            **dict.fromkeys((torch.tensor_split, Tensor.tensor_split), self._split),
            **dict.fromkeys((torch.tensor, torch.as_tensor, Tensor.new_tensor), self._gather),
            **dict.fromkeys((torch.isnan, Tensor.isnan, torch.isinf, Tensor.isinf), self._health),
            **dict.fromkeys((torch.isfinite, Tensor.isfinite), self._health),
            **dict.fromkeys(INDEXING, self._index),
            Tensor.data_ptr: self._point_at,
            Tensor.__dlpack__: self._share,
            Tensor.__deepcopy__: self._copy,
        }

    def begin(self, call: Call, pixels: PixelInputs, weights: WeightStorages) -> Call:
        """Returns a copy of the inputs that the model may change, with the pixels marked."""
        self._weight_keys = weights.matrix_parameter_keys

        def convert(tensor: Tensor, path: Path) -> Tensor:
            if not pixels.holds_pixels(tensor, path):
                return private_copy(tensor)
            self.decisions.pixels_lost = False
            if tensor.ndim >= 3 and not tensor.is_nested:
                self.input_channels.add(tensor.shape[-3])
            return self._own_pixels(tensor)

        args, kwargs = map_tensors((call.args, call.kwargs), convert)
        return Call(*args, **kwargs)

    def _own_pixels(self, tensor: Tensor) -> Tensor:
        twin = private_copy(tensor)
        self.taints.set(twin, Taint.UNKNOWN)
        return twin

    def seed_gradient(self, result: Tensor) -> Tensor:
        return torch.ones_like(result)

    def run(
        self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor], keys: list[int]
    ) -> Any:
        """Carry out one operator. `keys` identify the memory of its `tensors`."""
        result = operator.overload(*args, **kwargs)
        if operator.allocates:
            return self._allocated(operator, result)
        if self._touches_pixels(operator, keys):
            outputs = flat_tensors([result])
            if operator.name == "aten::_pack_padded_sequence":
                del outputs[1:]  # the batch sizes follow from the lengths
                self.decisions.decided |= self.taints.of(args[1]) is not None
            for output in outputs:
                self.taints.set(output, Taint.UNKNOWN)
            if operator.decides and not self.decisions.decided:
                self.decisions.decided = self._is_decision(operator, args)
        return result

    def _touches_pixels(self, operator: Operator, keys: list[int]) -> bool:
        """A layer with weights counts as doing so, whatever its input was taken to be."""
        if operator.formula is None:
            return self.taints.has_any(keys)
        self._pointed_at.clear()
        has_weights = not self._weight_keys.isdisjoint(keys)
        return has_weights or self.decisions.pixels_lost or self.taints.has_any(keys)

    def _is_decision(self, operator: Operator, args: Any) -> bool:
        if operator.name == "aten::index":
            masks = (index for index in flat_tensors(args[1:]) if index.dtype in MASK_TYPES)
            return any(map(self.taints.of, masks))
        return operator.name != "aten::_local_scalar_dense" or not self.decisions.read_as_an_index()

    def run_foreign(self, name: str, run: Callable[[], Any], inputs: Any, context: Any) -> Any:
        """Carry out an autograd function or an extension's operator, which may hide its work."""
        result = run()
        if is_named_like_nms(name) and self.any_marked(inputs):
            self.decisions.decided = True
        return result

    def run_foreign_backward(self, name: str, run: Callable[[], Any], context: Any) -> Any:
        return run()

    def spare_memory(self, is_scarce: bool, even_for_small_inputs: bool) -> None:
        """A real run cannot."""

    def any_marked(self, value: Any) -> bool:
        return any(map(self.taints.of, tensors_in(value)))

    def inherit(self, result: Any, inputs: Any) -> None:
        """Mark `result` as `inputs` are marked, since code that we cannot see connects them."""
        self._pointed_at.clear()
        if self.decisions.pixels_lost or self.any_marked(inputs):
            given = {id(memory_of(tensor)) for tensor in tensors_in(inputs)}
            for tensor in tensors_in(result):
                if id(memory_of(tensor)) not in given and not self.taints.of(tensor):
                    self.taints.set(tensor, Taint.UNKNOWN)
                    self._filtered_out_of_sight(tensor, inputs)

    def _filtered_out_of_sight(self, result: Any, inputs: Any) -> None:
        """Hidden code made `result`. If that code is a filter, the pixels have decided."""
        self.decisions.decided |= may_be_filtered(result, inputs)

    def _point_at(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self.taints.of(args[0]):
            self.decisions.pixels_lost = True
            self._pointed_at.append(args[0])
        return function(*args, **kwargs)

    def _share(self, function: Any, args: Any, kwargs: Any) -> Any:
        """DLPack gives another library the values."""
        self.decisions.decided |= self.taints.of(args[0]) is not None
        return self._point_at(function, args, kwargs)

    def _split(self, function: Any, args: Any, kwargs: Any) -> Any:
        """`tensor_split` reads its indices straight from memory."""
        if len(args) > 1 and isinstance(args[1], Tensor) and self.taints.of(args[1]):
            args = (args[0], self._export(Tensor.tolist, args[1:2], {}), *args[2:])
        return function(*args, **kwargs)

    def _allocated(self, operator: Operator, result: Any) -> Any:
        """Empty memory made right after a raw pointer was taken holds that code's result."""
        if self._pointed_at and operator.leaves_uninitialised:
            self.inherit(result, self._pointed_at.copy())
        return result

    def _index(self, function: Any, args: Any, kwargs: Any) -> Any:
        """`table[i]` reads a marked `i` as a plain int, and so would give an unmarked view."""
        before = self.decisions.indices_read
        result = self.decisions.run_reading(function, args, kwargs)
        picked = args[0] if result is None else result
        if self.decisions.indices_read > before and not self.taints.of(picked):
            self._mark(picked, holds_values=result is not None)
        return result

    def _mark(self, tensor: Tensor, holds_values: bool) -> None:
        self.taints.set(tensor, Taint.UNKNOWN)

    def _export(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self.taints.of(args[0]):
            self.decisions.decided = True
            self.decisions.pixels_lost |= function is not Tensor.tolist
        return function(*args, **kwargs)

    def _gather(self, function: Any, args: Any, kwargs: Any) -> Any:
        """`torch.tensor([x, y])` reads its elements straight from memory."""
        result = function(*args, **kwargs)
        data = args[-1] if args else None
        if isinstance(data, list | tuple) and self.any_marked(data):
            self.taints.set(result, Taint.UNKNOWN)
        return result

    def _copy(self, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if self.taints.of(args[0]):
            self.taints.set(result, Taint.UNKNOWN)
        return result

    def _health(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A check for NaN guards against divergence; it does not make cost depend on the image."""
        result = function(*args, **kwargs)
        if not self.infinities.are_in(args[0] if args else kwargs["input"]):
            self.taints.forget(id(memory_of(result)))
        return result

    def end(self) -> None:
        """The run's inputs and outputs are gone, and the model is restored."""
        self.taints.by_key.clear()
