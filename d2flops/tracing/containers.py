"""How each kind of container is taken apart for flattening, and put together again.

A container splits into children, which are flattened in turn, and a context: whatever else is
needed to rebuild it, such as a dict's keys. The context is kept in the schema.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from d2flops.errors import InputError
from d2flops.torch_utils.call import Call
from d2flops.torch_utils.objects import tensors_in
from d2flops.tracing.storable import Keys, Named


class Codec(NamedTuple):
    """The pair of functions that split and rebuild one kind of container."""

    #: object -> (children by the suffix that they add to a path, context)
    split: Callable[[Any], tuple[dict[str, Any], Any]]
    #: (class, children in that order, context) -> object
    join: Callable[[Any, list[Any], Any], Any]


_REGISTERED: dict[type, Codec] = {}


def register_type(
    cls: type,
    flatten: Callable[[Any], tuple[Sequence[Any], Any]],
    unflatten: Callable[[list[Any], Any], Any],
) -> None:
    """Teach `flatten_to_tuple` and `TracingAdapter` a container type, and its subclasses.

    `flatten(obj)` returns `(children, context)`, and `unflatten(children, context)` the object.
    The children are tensors or further containers. The context is whatever else is needed to
    rebuild the object, and must compare with `==`. The registration holds for the whole process.
    """
    if not isinstance(cls, type):
        raise InputError(f"register_type takes a class, not an instance of {type(cls).__name__}.")

    def split(value: Any) -> tuple[dict[str, Any], Any]:
        children, context = flatten(value)
        return _indexed(children), context

    _REGISTERED[cls] = Codec(split, lambda _, children, context: unflatten(children, context))


def codec_for(cls: type) -> Codec | None:
    """The codec of a container type, or None if its instances are leaves."""
    for base in cls.__mro__:
        library = base.__module__.partition(".")[0]
        if codec := _REGISTERED.get(base) or _BY_NAME.get(f"{library}.{base.__name__}"):
            return codec
    if issubclass(cls, Mapping):
        return Codec(_split_mapping, _join_mapping)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _NAMED_TUPLE
    if issubclass(cls, list | tuple):
        return _SEQUENCE
    return Codec(_split_dataclass, _join_dataclass) if dataclasses.is_dataclass(cls) else None


def _indexed(items: Sequence[Any]) -> dict[str, Any]:
    return {f"[{index}]": item for index, item in enumerate(items)}


def _named(value: Any, names: Sequence[str]) -> tuple[dict[str, Any], Any]:
    return {f".{name}": getattr(value, name) for name in names}, Keys(tuple(names))


def _split_mapping(value: Mapping[Any, Any]) -> tuple[dict[str, Any], Any]:
    try:
        keys = sorted(value)
    except TypeError:
        keys = sorted(value, key=repr)
    factory = getattr(value, "default_factory", None)
    context = Keys(tuple(keys), tuple(value), None if factory is None else Named.of(factory))
    return {f"[{key!r}]": value[key] for key in keys}, context


def _join_mapping(cls: Any, children: list[Any], keys: Keys) -> Any:
    by_key = dict(zip(keys.ordered, children, strict=True))
    items = {key: by_key[key] for key in keys.original}
    if issubclass(cls, defaultdict):
        return cls(keys.default_factory.target if keys.default_factory else None, items)
    try:
        # transformers' outputs are mappings and dataclasses at once.
        return cls(**items) if hasattr(cls, "__dataclass_fields__") else cls(items)
    except TypeError:
        return items


def _split_dataclass(value: Any) -> tuple[dict[str, Any], Any]:
    names = [field.name for field in dataclasses.fields(value)]
    parts, keys = _named(value, names)
    # A tensor kept in the schema would come back with its old values.
    extras = {
        name: extra
        for name, extra in getattr(value, "__dict__", {}).items()
        if name not in names and not tensors_in(extra)
    }
    return parts, dataclasses.replace(keys, extras=extras)


def _join_dataclass(cls: Any, children: list[Any], names: Keys) -> Any:
    value = object.__new__(cls)  # __post_init__ has already done its work on these values
    for name, child in [*zip(names.ordered, children, strict=True), *names.extras.items()]:
        object.__setattr__(value, name, child)
    return value


def _size_tensor(size: Any) -> torch.Tensor:
    if isinstance(size, torch.Tensor):
        return size
    if all(isinstance(side, torch.Tensor) for side in size):
        return torch.stack(list(size))  # sides that are being traced must not become constants
    return torch.tensor(size)


def _split_instances(value: Any) -> tuple[dict[str, Any], Any]:
    parts, names = _named(value, sorted(value.get_fields()))
    return {**parts, ".image_size": _size_tensor(value.image_size)}, names


def _join_instances(cls: Any, children: list[Any], names: Keys) -> Any:
    return cls(children[-1], **dict(zip(names.ordered, children[:-1], strict=True)))


def _split_images(attribute: str, value: Any) -> tuple[dict[str, Any], Any]:
    sizes = [_size_tensor(size) for size in value.image_sizes]
    return {f".{attribute}": getattr(value, attribute), ".image_sizes": sizes}, None


def _join_images(cls: Any, children: list[Any], _: None) -> Any:
    images, sizes = children
    return cls(images, [tuple(s if torch.jit.is_tracing() else s.tolist()) for s in sizes])


def _split_polygons(value: Any) -> tuple[dict[str, Any], Any]:
    polygons = [[torch.from_numpy(points) for points in instance] for instance in value.polygons]
    return {".polygons": polygons}, None


def _wrap(cls: Any, children: list[Any], _: Any) -> Any:
    return cls(children[0])


_SEQUENCE = Codec(lambda value: (_indexed(value), None), lambda cls, children, _: cls(children))
_NAMED_TUPLE = Codec(lambda value: _named(value, value._fields), lambda cls, c, _: cls._make(c))
_TENSOR_HOLDER = Codec(lambda value: _named(value, ["tensor"]), _wrap)
_REGISTERED[Call] = Codec(
    lambda call: _named(call, ["args", "kwargs"]), lambda cls, c, _: cls(*c[0], **c[1])
)
# By name, so that their libraries need not be imported.
_BY_NAME = {
    "detectron2.Boxes": _TENSOR_HOLDER,  # RotatedBoxes derives from it
    "detectron2.BitMasks": _TENSOR_HOLDER,
    "detectron2.ROIMasks": _TENSOR_HOLDER,
    "detectron2.Keypoints": _TENSOR_HOLDER,
    "detectron2.PolygonMasks": Codec(_split_polygons, _wrap),
    "detectron2.Instances": Codec(_split_instances, _join_instances),
    "detectron2.ImageList": Codec(partial(_split_images, "tensor"), _join_images),
    "torchvision.ImageList": Codec(partial(_split_images, "tensors"), _join_images),
}
