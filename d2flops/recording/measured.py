"""Measured mode: operators run for real, and we note when the pixels first decide anything."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from d2flops.recording.entries import Entry
from d2flops.recording.marks import Marks, holds_pixels
from d2flops.runtime.call import Call
from d2flops.runtime.objects import Path, map_tensors, memory_of, private_copy, tensors_in
from d2flops.runtime.operators import Operator, flat_tensors, is_nms

Handler = Callable[[Any, Any, Any], Any]
MASK_TYPES = (torch.bool, torch.uint8)


class Measured:
    """Carries out operators for the recorder. Capacity mode overrides how."""

    def __init__(self, model: nn.Module) -> None:
        self.marks = Marks()
        self.entries: list[Entry] = []
        #: Something derived from the pixels has decided a shape or a branch.
        self.decided = False
        #: The pixels are, or have been, out of torch's sight. Any contraction may hold them.
        self.lost = False
        self._running: tuple[Any, Any] | None = None
        self._argument_names = _positional_names(model)
        #: Torch functions that reach values in ways that the dispatcher does not show.
        self.handlers: dict[Any, Handler] = {
            **dict.fromkeys((Tensor.tolist, Tensor.numpy, Tensor.__array__), self._export),
            **dict.fromkeys((torch.tensor, torch.as_tensor, Tensor.new_tensor), self._gather),
            **dict.fromkeys((torch.isnan, Tensor.isnan, torch.isinf, Tensor.isinf), self._health),
            Tensor.__deepcopy__: self._copy,
            **dict.fromkeys((torch.isfinite, Tensor.isfinite), self._health),
            **dict.fromkeys(
                (Tensor.__getitem__, Tensor.__setitem__, functional.one_hot), self.call
            ),
        }

    def begin(self, call: Call) -> Call:
        """Start a run. Returns the model's own copy of the inputs."""
        self.entries, self.decided, self.lost = [], False, True

        def convert(tensor: Tensor, path: Path) -> Tensor:
            if not self.is_pixels(tensor, path):
                return private_copy(tensor)
            self.lost = False
            return self._own_pixels(tensor)

        args, kwargs = map_tensors((call.args, call.kwargs), convert)
        return Call(*args, **kwargs)

    def is_pixels(self, tensor: Tensor, path: Path) -> bool:
        """`path` leads to the tensor from the pair of a call's arguments and keywords."""
        if path[0] == 0 and path[1] < len(self._argument_names):
            path = (self._argument_names[path[1]], *path[2:])
        return holds_pixels(tensor, path)

    def _own_pixels(self, tensor: Tensor) -> Tensor:
        twin = private_copy(tensor)
        self.marks.set(twin)
        return twin

    def seed_gradient(self, result: Tensor) -> Tensor:
        return torch.ones_like(result)

    def run(
        self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor], keys: list[int]
    ) -> Any:
        """Carry out one operator. `keys` identify the memory of its `tensors`."""
        result = operator.overload(*args, **kwargs)
        if not operator.allocates and self._touches_pixels(operator, keys):
            outputs = flat_tensors([result])
            if operator.name == "aten::_pack_padded_sequence":
                del outputs[1:]  # the batch sizes follow from the lengths
            for output in outputs:
                self.marks.set(output)
            if operator.decides and not self.decided:
                self.decided = self._is_decision(operator, args)
        return result

    def _touches_pixels(self, operator: Operator, keys: list[int]) -> bool:
        if not self.marks.by_key.keys().isdisjoint(keys):
            return True
        return self.lost and operator.formula is not None

    def _is_decision(self, operator: Operator, args: Any) -> bool:
        if operator.name == "aten::index":
            masks = (index for index in flat_tensors(args[1:]) if index.dtype in MASK_TYPES)
            return any(map(self.marks.of, masks))
        return operator.name != "aten::_local_scalar_dense" or not self.reads_an_index()

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Run a function inside which torch may read a value just to use it as an index."""
        self._running = function, args
        try:
            return function(*args, **kwargs)
        finally:
            self._running = None

    def reads_an_index(self) -> bool:
        """Whether torch is reading a value only to pick an element or to check its range."""
        if self._running is None:
            return False
        function, args = self._running
        if function is functional.one_hot:
            return len(args) < 2 or args[1] != -1
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        bounds = [(p.start, p.stop, p.step) for p in parts if isinstance(p, slice)]
        flags = [p for p in parts if isinstance(p, Tensor) and p.dtype in MASK_TYPES]
        return not flat_tensors(bounds) and not flags

    def run_foreign(self, name: str, run: Callable[[], Any], inputs: Any, context: Any) -> Any:
        """Carry out an autograd function or an extension's operator, which may hide its work."""
        result = run()
        if is_nms(name) and self.any_marked(inputs):
            self.decided = True
        return result

    def run_foreign_backward(self, name: str, run: Callable[[], Any], context: Any) -> Any:
        return run()

    def any_marked(self, value: Any) -> bool:
        return any(map(self.marks.of, tensors_in(value)))

    def inherit(self, result: Any, inputs: Any) -> None:
        """Code out of our sight made `result` from `inputs`."""
        if self.lost or self.any_marked(inputs):
            given = {id(memory_of(tensor)) for tensor in tensors_in(inputs)}
            for tensor in tensors_in(result):
                if id(memory_of(tensor)) not in given and not self.marks.of(tensor):
                    self.marks.set(tensor)

    def _export(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self.marks.of(args[0]):
            self.decided = True
            self.lost |= function is not Tensor.tolist
        return function(*args, **kwargs)

    def _gather(self, function: Any, args: Any, kwargs: Any) -> Any:
        """`torch.tensor([x, y])` reads its elements straight from memory."""
        result = function(*args, **kwargs)
        data = args[-1] if args else None
        if isinstance(data, list | tuple) and self.any_marked(data):
            self.marks.set(result)
        return result

    def _copy(self, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if self.marks.of(args[0]):
            self.marks.set(result)
        return result

    def _health(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A check for NaN guards against divergence; it does not make cost depend on the image."""
        result = function(*args, **kwargs)
        self.marks.forget(id(memory_of(result)))
        return result

    def end(self) -> None:
        """The run's inputs and outputs are gone, and the model is restored."""
        for key in list(self.marks.by_key):
            self.marks.forget(key)


def _positional_names(model: nn.Module) -> list[str]:
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except (TypeError, ValueError, AttributeError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
