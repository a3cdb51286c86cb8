"""A snapshot of everything in a model, or in its inputs, that a run can change."""

from itertools import chain
from typing import Any

import torch
from torch import nn

from d2flops.guard.contents import ArrayContents, ContainerContents, SlotContents
from d2flops.guard.reachable import Survey
from d2flops.torch_utils import private
from d2flops.torch_utils.interrupts import Uninterrupted
from d2flops.torch_utils.objects import memory_of, tensors_in
from d2flops.torch_utils.operators import operator_of

_LARGEST_EAGER_COPY = 1 << 20


class Snapshot:
    """Attributes, hooks, flags, gradients and tensor values, to be put back by `restore`.

    Copying every weight would double the model's memory, so a tensor is copied only when
    `before_write` announces a change. `copy_buffers` also covers writes that bypass torch.
    """

    def __init__(self, root: Any, copy_buffers: bool = False) -> None:
        found = Survey(root)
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
        self._classes = list(map(type, chain(self.modules, self._tensors)))
        self._data = [tensor.data for tensor in self._tensors]
        self._memories = list(map(memory_of, self._tensors))
        self._leaves = [tensor for tensor in self._tensors if tensor.is_leaf]
        self._flags = [leaf.requires_grad for leaf in self._leaves]
        self._gradients = [leaf.grad for leaf in self._leaves]
        self._hooks = [dict(private.gradient_hooks(leaf)) for leaf in self._leaves]
        self._owned = {id(memory) for memory in self._memories}
        self._copies: dict[int, tuple[Any, Any]] = {}
        for module in self.modules if copy_buffers else ():
            for buffer in module.buffers(recurse=False):
                if not nn.parameter.is_lazy(buffer) and buffer.numel() <= _LARGEST_EAGER_COPY:
                    self.before_write(buffer)

    def before_write(self, tensor: torch.Tensor) -> None:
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
            self._restore_classes()

    def _restore_classes(self) -> None:
        everything = [*self.modules, *self._tensors]
        if list(map(type, everything)) != self._classes:
            for item, cls in zip(everything, self._classes, strict=True):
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
        for leaf, flag, gradient in zip(self._leaves, self._flags, self._gradients, strict=True):
            if leaf.requires_grad is not flag:
                leaf.requires_grad = flag
            if leaf.grad is not gradient:
                leaf.grad = gradient
        for hooks, saved in zip(
            map(private.gradient_hooks, self._leaves), self._hooks, strict=True
        ):
            if hooks != saved:
                hooks.clear()
                hooks.update(saved)


class WriteWatch(private.DispatchMode):
    """Tells a snapshot of each write before it happens."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot

    def dispatch(self, overload: Any, args: Any, kwargs: Any) -> Any:
        operator = operator_of(overload)
        for tensor in operator.at_risk(args, kwargs) if operator.may_write else ():
            self._snapshot.before_write(tensor)
        return overload(*args, **kwargs)
