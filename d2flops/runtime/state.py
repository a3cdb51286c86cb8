"""A snapshot of everything in a model that running it can change."""

import operator
from collections import deque
from itertools import chain
from typing import Any

import torch
from torch import nn

from d2flops.runtime import private
from d2flops.runtime.interrupts import uninterrupted
from d2flops.runtime.objects import SCALARS, memory_of
from d2flops.runtime.operators import operator_of

# Objects of these packages belong to the process, not to the model that refers to them.
_FOREIGN = frozenset(
    "builtins concurrent lightning lightning_fabric logging multiprocessing omegaconf "
    "pytorch_lightning queue threading torch unittest".split()
)
_LONGEST_CONTAINER = 100_000
_LARGEST_EAGER_COPY = 1 << 20


class Contents:
    """What some containers held, with a quick test of whether they still do."""

    def __init__(self, containers: list[Any]) -> None:
        self._empty = [container for container in containers if not container]
        self._dicts = [c for c in containers if c and isinstance(c, dict)]
        self._others = [c for c in containers if c and not isinstance(c, dict)]
        self._items = [list(container.items()) for container in self._dicts]
        self._members = [list(container) for container in self._others]
        self.values = self._current()

    def _current(self) -> list[Any]:
        return [*chain.from_iterable(map(dict.values, self._dicts)), *chain(*self._others)]

    def unchanged(self) -> bool:
        now = self._current()
        same = len(now) == len(self.values) and all(map(operator.is_, now, self.values))
        return same and not any(self._empty)

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for container, items in zip(self._dicts, self._items, strict=True):
            # Flat pairs compare by identity; == would compare tensors.
            now, then = [*chain(*container.items())], [*chain(*items)]
            if len(now) != len(then) or not all(map(operator.is_, now, then)):
                container.clear()
                for key, value in items:
                    container[key] = value
        for container, members in zip(self._others, self._members, strict=True):
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(members)


def survey(model: nn.Module) -> tuple[list[nn.Module], list[Any], list[torch.Tensor]]:
    """The modules, mutable containers and tensors that a model's attributes lead to."""
    modules: list[nn.Module] = []
    containers: list[Any] = []
    tensors: list[torch.Tensor] = []
    seen: set[int] = set()
    # The number is how many more helper objects, such as a cache, may be entered.
    pending: list[tuple[Any, int]] = [(model, 0)]
    while pending:
        item, reach = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        inside: Any = ()
        if isinstance(item, dict | list | set | deque | tuple):
            if len(item) <= _LONGEST_CONTAINER:
                if not isinstance(item, tuple):
                    containers.append(item)
                inside = item.values() if isinstance(item, dict) else item
        elif isinstance(item, torch.Tensor):
            tensors.append(item)
        elif isinstance(item, nn.Module):
            modules.append(item)
            containers.append(vars(item))
            pending += [
                (value, 0 if name.endswith("_hooks") else 2)
                for name, value in vars(item).items()
                if type(value) not in SCALARS
            ]
            if isinstance(item, torch.jit.ScriptModule):
                inside = [*item.children(), *item.parameters(False), *item.buffers(False)]
        elif reach and type(item).__module__.partition(".")[0] not in _FOREIGN:
            if isinstance(getattr(item, "__dict__", None), dict):
                inside, reach = [vars(item)], reach - 1
        if inside:
            pending += [(value, reach) for value in inside if type(value) not in SCALARS]
    return modules, containers, tensors


class Snapshot:
    """Attributes, hooks, flags, gradients and tensor values, to be put back by `restore`.

    Copying every weight would double the model's memory, so a tensor is copied only when
    `before_write` announces a change. `copy_buffers` also covers writes that bypass torch.
    """

    def __init__(self, model: nn.Module, copy_buffers: bool = False) -> None:
        self._modules, containers, self._tensors = survey(model)
        self._contents = Contents(containers)
        self._scripted = [
            (module, private.script_attributes(module))
            for module in self._modules
            if isinstance(module, torch.jit.ScriptModule)
        ]
        # Lazy modules and their parameters change class on their first call.
        self._classes = list(map(type, chain(self._modules, self._tensors)))
        self._data = [tensor.data for tensor in self._tensors]
        self._memories = list(map(memory_of, self._tensors))
        self._leaves = [tensor for tensor in self._tensors if tensor.is_leaf]
        self._flags = [leaf.requires_grad for leaf in self._leaves]
        self._gradients = [leaf.grad for leaf in self._leaves]
        self._owned = {id(memory) for memory in self._memories}
        self._copies: dict[int, tuple[Any, Any]] = {}
        for buffer in model.buffers() if copy_buffers else ():
            if not nn.parameter.is_lazy(buffer) and buffer.numel() <= _LARGEST_EAGER_COPY:
                self.before_write(buffer)

    def held_objects(self) -> list[Any]:
        """What the model's attributes and containers held, at any depth."""
        return self._contents.values

    def before_write(self, tensor: torch.Tensor) -> None:
        memory = memory_of(tensor)
        if id(memory) in self._owned and id(memory) not in self._copies:
            with private.no_dispatch(), torch.no_grad():
                self._copies[id(memory)] = memory, memory.clone()

    def copy_everything(self) -> None:
        for tensor in self._tensors:
            if not nn.parameter.is_lazy(tensor):
                self.before_write(tensor)

    @uninterrupted()
    def restore(self) -> None:
        if not self._contents.unchanged():
            self._contents.restore()
        for module, values in self._scripted:
            for name, value in values.items():
                setattr(module, name, value)
        with torch.no_grad():
            self._restore_tensors()
        everything = [*self._modules, *self._tensors]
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
