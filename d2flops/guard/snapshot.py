"""A snapshot of everything in a model, or in its inputs, that a run can change."""

import operator
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import accumulate, chain, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from d2flops.guard.reachable import Reachable
from d2flops.torch_utils import private
from d2flops.torch_utils.interrupts import Uninterrupted
from d2flops.torch_utils.objects import EMPTY_SLOT, memory_of, slots_of, tensors_in
from d2flops.torch_utils.operators import operator_of

_LARGEST_EAGER_COPY = 1 << 20
# Nothing announces a write to an array, so each is copied beforehand, and compared after each run.
_MOST_ARRAY_BYTES = 64 << 20


class Change(NamedTuple):
    """One thing that `Snapshot.restore` undid."""

    #: The dict, list or object that changed, or the tensor or array that was overwritten.
    holder: Any
    #: A dict's key or an attribute's name. For a list or a set, `old` and `new` list its members.
    key: Any = None
    old: Any = None
    new: Any = None


class Snapshot:
    """Attributes, hooks, flags, gradients and tensor values, to be put back by `restore`.

    Copying every weight would double the model's memory, so a tensor is copied only when
    `before_write` announces a change. With `copy_buffers`, small buffers are copied at once, which
    also covers writes that bypass torch, from NumPy or an extension. An `earlier` snapshot is
    told of each write too.
    """

    def __init__(
        self, root: Any, copy_buffers: bool = False, earlier: "Snapshot | None" = None
    ) -> None:
        found, self.earlier = Reachable(root), earlier
        self.modules, self._tensors = found.modules, found.tensors
        #: All that the attributes and containers held, at any depth.
        self.held_objects = list(found.objects.values())
        self._containers = _ContainerContents(found.containers)
        self._slots = found.slots
        self._arrays = [(array, array.copy()) for array in _smallest_arrays(found.arrays)]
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
        if self.earlier is not None:
            self.earlier.before_write(tensor)
        memory = memory_of(tensor)
        if id(memory) in self._owned and id(memory) not in self._copies:
            with private.no_dispatch(), torch.no_grad():
                self._copies[id(memory)] = memory, memory.clone()

    def copy_everything(self, but_parameters: bool = False) -> None:
        for tensor in self._tensors:
            is_left_out = but_parameters and isinstance(tensor, nn.Parameter)
            if not (is_left_out or nn.parameter.is_lazy(tensor)):
                self.before_write(tensor)

    def restore(self) -> list[Change]:
        """Put everything back. Returns what had changed, and the tensors that had been copied."""
        with Uninterrupted(), torch.no_grad():
            changes = self._containers.restore()
            for owner, slots in self._slots:
                changes += _restore_slots(owner, slots)
            for array, saved in self._arrays:
                if array.tobytes() != saved.tobytes():
                    array[...] = saved
                    changes.append(Change(array.base))  # of which ours is a view
            for module, values in self._scripted:
                now = private.script_attributes(module)
                for name, value in values.items():
                    if now.get(name) is not value:
                        changes.append(Change(module, name, value, now.get(name)))
                    setattr(module, name, value)
            changes += self._restore_tensors()
            for item, cls in self._classes:
                if type(item) is not cls:
                    item.__class__ = cls
            return changes

    def _restore_tensors(self) -> list[Change]:
        changes = []
        for memory, saved in self._copies.values():
            if memory.size() != saved.size():
                memory.resize_(saved.size())
            memory.copy_(saved)  # through the storage, so no version counter moves
        for tensor, data, memory in zip(self._tensors, self._data, self._memories, strict=True):
            if memory_of(tensor) is not memory or id(memory) in self._copies:
                tensor.data = data
                changes.append(Change(tensor))
        self._copies.clear()
        for leaf, requires_grad, gradient, saved_hooks in self._leaves:
            if leaf.requires_grad is not requires_grad:
                leaf.requires_grad = requires_grad
            if leaf.grad is not gradient:
                leaf.grad = gradient
            if (hooks := private.gradient_hooks(leaf)) != saved_hooks:
                hooks.clear()
                hooks.update(saved_hooks)
        return changes


class WriteWatch(private.DispatchMode):
    """A dispatch mode that calls a snapshot's `before_write` ahead of each in-place operator."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot

    def dispatch(self, overload: Any, args: Any, kwargs: Any) -> Any:
        for tensor in operator_of(overload).at_risk(args, kwargs):
            self._snapshot.before_write(tensor)
        return overload(*args, **kwargs)


def _plain_class(container: Any) -> Any:
    """A container's built-in base. A subclass's methods may convert values or forbid writing."""
    return next(c for c in (OrderedDict, dict, list, set, deque) if isinstance(container, c))


def _members(container: Any) -> list[Any]:
    """What a container holds, as a flat list. A dict's keys and values alternate."""
    cls = _plain_class(container)
    return [*chain(*cls.items(container))] if issubclass(cls, dict) else [*cls.__iter__(container)]


def _are_the_same(these: list[Any], those: list[Any]) -> bool:
    """Compare by identity, since `==` would compare the values of tensors."""
    return len(these) == len(those) and all(map(operator.is_, these, those))


class _ContainerContents:
    """What some dicts, lists, sets and deques held."""

    def __init__(self, containers: list[Any]) -> None:
        self._empty = [container for container in containers if not len(container)]
        self._filled = [(c, _members(c)) for c in containers if len(c)]
        self._dicts = [c for c, _ in self._filled if isinstance(c, dict)]
        self._others = [c for c, _ in self._filled if not isinstance(c, dict)]
        self._everything = self._current()

    def _current(self) -> list[Any]:
        """The members of all the filled containers in one list, which is quick to compare."""
        keys, values = map(dict.keys, self._dicts), map(dict.values, self._dicts)
        # A None ends each one, or an item that moved from one list to the next would not show.
        others = chain.from_iterable(zip(self._others, repeat([None]), strict=False))
        return [*chain(*keys, *values, *others)]

    def restore(self) -> list[Change]:
        changed: list[tuple[Any, list[Any]]] = [(c, []) for c in filter(len, self._empty)]
        if not _are_the_same(self._current(), self._everything):
            changed += [(c, old) for c, old in self._filled if not _are_the_same(_members(c), old)]
        changes = [change for pair in changed for change in _changes_in(*pair)]
        for container, members in changed:
            _refill(container, members)
        return changes


def _changes_in(container: Any, members: list[Any]) -> Iterator[Change]:
    if not isinstance(container, dict):
        yield Change(container, None, members, _members(container))
        return
    before = dict(zip(members[::2], members[1::2], strict=True))
    for key, value in dict.items(container):
        if value is not before.get(key):
            yield Change(container, key, before.get(key), value)


def _refill(container: Any, members: list[Any]) -> None:
    cls = _plain_class(container)
    cls.clear(container)
    if issubclass(cls, dict):
        for key, value in zip(members[::2], members[1::2], strict=True):
            cls.__setitem__(container, key, value)
    else:
        (cls.update if cls is set else cls.extend)(container, members)


def _restore_slots(owner: Any, saved: dict[Any, Any]) -> list[Change]:
    changes = []
    for slot, value in slots_of(owner).items():
        if value is saved.get(slot, value):
            continue
        changes.append(Change(owner, slot.__name__, saved[slot], value))
        if saved[slot] is EMPTY_SLOT:
            slot.__delete__(owner)
        else:
            slot.__set__(owner, saved[slot])
    return changes


def _smallest_arrays(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Plain views of the smallest arrays that can be written to, up to a total size."""
    writable = (a for a in arrays if a.flags.writeable and not isinstance(a, np.memmap))
    views = sorted((a.view(np.ndarray) for a in writable), key=lambda view: view.nbytes)
    totals = accumulate(view.nbytes for view in views)
    return [view for view, total in zip(views, totals, strict=True) if total <= _MOST_ARRAY_BYTES]
