"""A snapshot of everything in a model, or in its inputs, that a run can change."""

from typing import Any

import torch
from torch import nn

from d2flops.guard.contents import ArrayContents, ContainerContents, SlotContents
from d2flops.guard.reachable import Reachable
from d2flops.torch_utils import private
from d2flops.torch_utils.interrupts import Uninterrupted
from d2flops.torch_utils.objects import memory_of, tensors_in
from d2flops.torch_utils.operators import operator_of

_LARGEST_EAGER_COPY = 1 << 20


class Snapshot:
    """Attributes, hooks, flags, gradients and tensor values, to be put back by `restore`.

    Copying every weight would double the model's memory, so a tensor is copied only when
    `before_write` announces a change. With `copy_buffers`, small buffers are copied at once, which
    also covers writes that bypass torch, from NumPy or an extension.
    """

    def __init__(self, root: Any, copy_buffers: bool = False) -> None:
        found = Reachable(root)
        self.modules, self._tensors = found.modules, found.tensors
        #: All that the attributes and containers held, at any depth.
        self.held_objects = list(found.objects.values())
        self._contents: list[Any] = [
            ContainerContents(found.containers),
            SlotContents(found.slotted),
            ArrayContents(found.arrays),
        ]
        self._scripted = [
            (module, private.script_attributes(module))
            for module in self.modules
            if isinstance(module, torch.jit.ScriptModule)
        ]
        # Lazy modules and their parameters change class on their first call.
        self._classes = [(item, type(item)) for item in (*self.modules, *self._tensors)]
        self._data = [tensor.data for tensor in self._tensors]
        self._memories = list(map(memory_of, self._tensors))
        self._leaves = [
            (tensor, tensor.requires_grad, tensor.grad, dict(private.gradient_hooks(tensor)))
            for tensor in self._tensors
            if tensor.is_leaf
        ]
        self._owned = {id(memory) for memory in self._memories}
        self._copies: dict[int, tuple[Any, Any]] = {}
        for module in self.modules if copy_buffers else ():
            for buffer in module.buffers(recurse=False):
                if not nn.parameter.is_lazy(buffer) and buffer.numel() <= _LARGEST_EAGER_COPY:
                    self.before_write(buffer)

    def before_write(self, tensor: torch.Tensor) -> None:
        """Copy the tensor's memory, if it is among the saved tensors' and has no copy yet."""
        if private.is_a_wrapper(tensor):
            for inner in tensors_in(vars(tensor)):
                self.before_write(inner)
            return
        memory = memory_of(tensor)
        if id(memory) in self._owned and id(memory) not in self._copies:
            with private.no_dispatch(), torch.no_grad():
                self._copies[id(memory)] = memory, memory.clone()

    def copy_everything(self) -> None:
        for tensor in self._tensors:
            if not nn.parameter.is_lazy(tensor):
                self.before_write(tensor)

    def restore(self) -> None:
        with Uninterrupted(), torch.no_grad():
            for contents in self._contents:
                contents.restore()
            for module, values in self._scripted:
                for name, value in values.items():
                    setattr(module, name, value)
            self._restore_tensors()
            for item, cls in self._classes:
                if type(item) is not cls:
                    item.__class__ = cls

    def _restore_tensors(self) -> None:
        for memory, saved in self._copies.values():
            if memory.size() != saved.size():
                memory.resize_(saved.size())
            memory.copy_(saved)  # through the storage, so no version counter moves
        for tensor, data, memory in zip(self._tensors, self._data, self._memories, strict=True):
            if memory_of(tensor) is not memory or id(memory) in self._copies:
                tensor.data = data
        self._copies.clear()
        for leaf, requires_grad, gradient, saved_hooks in self._leaves:
            if leaf.requires_grad is not requires_grad:
                leaf.requires_grad = requires_grad
            if leaf.grad is not gradient:
                leaf.grad = gradient
            if (hooks := private.gradient_hooks(leaf)) != saved_hooks:
                hooks.clear()
                hooks.update(saved_hooks)


class WriteWatch(private.DispatchMode):
    """A dispatch mode that calls a snapshot's `before_write` ahead of each in-place operator."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot

    def dispatch(self, overload: Any, args: Any, kwargs: Any) -> Any:
        operator = operator_of(overload)
        for tensor in operator.at_risk(args, kwargs) if operator.may_write else ():
            self._snapshot.before_write(tensor)
        return overload(*args, **kwargs)
