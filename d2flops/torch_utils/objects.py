"""Finding and replacing the tensors in any Python object, and finding the memory behind them."""

import copy
import enum
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from d2flops.torch_utils import private

#: The keys, indices and attribute names that lead to a part of an object.
Path = tuple[Any, ...]

SCALARS = frozenset(
    {int, float, bool, complex, str, bytes, type(None), type(...), range}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
)
_NOT_DATA = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum)
EMPTY_SLOT = object()


def slots_of(value: Any) -> dict[Any, Any]:
    """The descriptor of each of an object's `__slots__`, with its value or `EMPTY_SLOT`."""
    found = {}
    for cls in type(value).__mro__:
        for slot in vars(cls).values() if "__slots__" in vars(cls) else ():
            if isinstance(slot, types.MemberDescriptorType):
                try:
                    found[slot] = slot.__get__(value)
                except AttributeError:
                    found[slot] = EMPTY_SLOT
    return found


def _attributes(value: Any) -> dict[str, Any]:
    """An object's instance attributes, slots included."""
    if isinstance(value, _NOT_DATA):
        return {}
    filled = {s.__name__: item for s, item in slots_of(value).items() if item is not EMPTY_SLOT}
    return dict(getattr(value, "__dict__", ())) | filled


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple | deque):
        yield from zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if type(value) not in (dict, list, tuple):
        yield from _attributes(value).items()


def tensors_in(value: Any, kinds: Any = torch.Tensor) -> list[Any]:
    """Every tensor, or instance of `kinds`, that `value` holds at any depth, once and in order."""
    found, seen, pending = [], set(), [value]
    while pending:
        item = pending.pop()
        if type(item) in SCALARS or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, kinds):
            found.append(item)
        else:
            pending.extend(reversed([child for _, child in _children(item)]))
    return found


def map_tensors(value: Any, convert: Callable[[torch.Tensor, Path], Any]) -> Any:
    """A copy of `value` with `convert(tensor, path)` for each tensor. Arrays are copied too."""
    # Recursive closures would form a cycle, and keep `convert` and the tensors alive.
    return _mapped(value, (), convert, {})


def _mapped(item: Any, path: Path, convert: Any, copies: dict[int, Any]) -> Any:
    if type(item) in SCALARS:
        return item
    if id(item) not in copies:
        copies[id(item)] = item  # a cycle leads back to the original
        copies[id(item)] = _rebuilt(item, path, convert, copies)
    return copies[id(item)]


def _rebuilt(item: Any, path: Path, convert: Any, copies: dict[int, Any]) -> Any:
    def visit(key: Any, part: Any) -> Any:
        return _mapped(part, (*path, key), convert, copies)

    if isinstance(item, torch.Tensor):
        return convert(item, path)
    if isinstance(item, np.ndarray):
        return item.copy()
    if isinstance(item, tuple):
        parts = list(map(visit, getattr(item, "_fields", range(len(item))), item))
        return item._make(parts) if hasattr(item, "_make") else type(item)(parts)
    container = isinstance(item, dict | list | deque)
    if not container and not tensors_in(item, (torch.Tensor, np.ndarray)):
        return item
    twin = copy.copy(item)
    if container:
        for key, part in list(item.items() if isinstance(item, dict) else enumerate(item)):
            twin[key] = visit(key, part)
    if type(item) not in (dict, list):
        for name, part in _attributes(item).items():
            object.__setattr__(twin, name, visit(name, part))
    return twin


def private_copy(tensor: torch.Tensor, _path: Path = ()) -> torch.Tensor:
    """A copy that a model may overwrite, and through which no gradient reaches the caller."""
    with torch.inference_mode(False), torch.enable_grad():
        twin = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        twin = twin if tensor.is_leaf else twin.clone()
    if not private.has_own_dispatch(tensor):  # or else `clone` has copied its attributes already
        vars(twin).update(vars(tensor))
    return twin


class Indescribable(Exception):  # noqa: N818
    """Raised by `describe` for an object that is opaque, too large or too deeply nested."""


def describe(
    value: Any,
    of_tensor: Callable[[torch.Tensor], Hashable],
    ignored_keys: frozenset[str] = frozenset(),
    depth: int = 0,
) -> Any:
    """A hashable key, equal only for objects of equal contents. `of_tensor` gives a tensor's."""
    kind = type(value)
    if kind in SCALARS or isinstance(value, np.generic | enum.Enum):
        return kind, value
    if isinstance(value, torch.Tensor):
        return of_tensor(value)
    if isinstance(value, np.ndarray) and value.size <= 4096 and value.dtype != object:
        return value.shape, value.dtype, value.tobytes()
    parts = list(_children(value))
    if depth > 16 or not (parts or isinstance(value, dict | list | tuple)):
        raise Indescribable
    kept = [(key, part) for key, part in parts if key not in ignored_keys]
    return kind, tuple((k, describe(part, of_tensor, ignored_keys, depth + 1)) for k, part in kept)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary dense tensor, which has only a shape, strides and a dtype."""
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def memory_of(tensor: torch.Tensor) -> Any:
    """The tensor's storage, which it shares with its views and which lives as long as they do."""
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError, ValueError):
        return tensor  # sparse, opaque and uninitialised tensors have no single storage


def stored_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors that hold a tensor's data: itself, unless it is sparse or a wrapper."""
    if tensor.layout is torch.sparse_coo:
        with private.no_dispatch():
            return list(private.sparse_parts(tensor))
    if type(tensor) is not torch.Tensor and private.is_a_wrapper(tensor):
        return [part for inner in tensors_in(vars(tensor)) for part in stored_tensors(inner)]
    return [tensor]
