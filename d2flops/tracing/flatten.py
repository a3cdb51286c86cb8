"""Any nested input or output as a flat tuple of leaves, and a schema that rebuilds it."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from d2flops.errors import InputError
from d2flops.runtime.call import Call


class _Codec(NamedTuple):
    """How one kind of container is taken apart and put together again."""

    #: object -> (children by the suffix that they add to a path, context)
    split: Callable[[Any], tuple[dict[str, Any], Any]]
    #: (class, children in that order, context) -> object
    join: Callable[[Any, list[Any], Any], Any]


@dataclass(frozen=True)
class Schema:
    """Call it with the flat tuple to get the object back. Equal structures have equal schemas."""

    #: None for a leaf.
    kind: type | None = None
    context: Any = None
    labels: tuple[str, ...] = ()
    children: tuple["Schema", ...] = ()
    #: How many leaves it takes.
    size: int = 1
    codec: _Codec | None = field(default=None, compare=False, repr=False)

    def __call__(self, values: Sequence[Any]) -> Any:
        if len(values) != self.size:
            raise InputError(f"This schema rebuilds from {self.size} values, not {len(values)}.")
        return self._build(iter(values))

    def _build(self, values: Iterator[Any]) -> Any:
        if self.codec is None:
            return next(values)
        children = [child._build(values) for child in self.children]
        return self.codec.join(self.kind, children, self.context)

    def paths(self, root: str) -> Iterator[str]:
        """Where each leaf sits, such as `inputs[0]['instances'].gt_boxes`."""
        if self.codec is None:
            yield root
        for label, child in zip(self.labels, self.children, strict=True):
            yield from child.paths(root + label)


def flatten_to_tuple(obj: Any) -> tuple[tuple[Any, ...], Schema]:
    """`(leaves, schema)`, such that `schema(leaves)` equals `obj`. Dict keys are sorted."""
    return flatten_at(obj, "obj")


def flatten_at(obj: Any, root: str) -> tuple[tuple[Any, ...], Schema]:
    leaves: list[Any] = []

    def visit(value: Any, path: str, above: frozenset[int]) -> Schema:
        codec = _codec_for(value)
        if codec is None:
            leaves.append(value)
            return Schema()
        if id(value) in above:
            raise InputError(f"{path} contains itself, so it cannot be flattened.")
        parts, context = codec.split(value)
        above |= {id(value)}
        children = tuple(visit(part, path + label, above) for label, part in parts.items())
        size = sum(child.size for child in children)
        return Schema(type(value), context, tuple(parts), children, size, codec)

    schema = visit(obj, root, frozenset())
    return tuple(leaves), schema


_REGISTERED: dict[type, _Codec] = {}


def register_type(
    cls: type,
    flatten: Callable[[Any], tuple[Sequence[Any], Any]],
    unflatten: Callable[[list[Any], Any], Any],
) -> None:
    """Teach `flatten_to_tuple` and `TracingAdapter` a container type, and its subclasses.

    `flatten(obj)` returns `(children, context)`, and `unflatten(children, context)` the object.
    The context is whatever else is needed, and must compare with `==`.
    """
    if not isinstance(cls, type):
        raise InputError(f"register_type takes a class, not an instance of {type(cls).__name__}.")

    def split(value: Any) -> tuple[dict[str, Any], Any]:
        children, context = flatten(value)
        return _indexed(children), context

    _REGISTERED[cls] = _Codec(split, lambda _, children, context: unflatten(children, context))


def _codec_for(value: Any) -> _Codec | None:
    for base in type(value).__mro__:
        if codec := _REGISTERED.get(base) or _BY_NAME.get(_library_name(base)):
            return codec
    if isinstance(value, Mapping):
        return _MAPPING
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _NAMED_TUPLE
    if isinstance(value, list | tuple):
        return _SEQUENCE
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _DATACLASS
    return None


def _library_name(cls: type) -> str:
    """Recognises a library's type without importing the library."""
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


def _indexed(items: Sequence[Any]) -> dict[str, Any]:
    return {f"[{index}]": item for index, item in enumerate(items)}


def _named(value: Any, names: Sequence[str]) -> tuple[dict[str, Any], Any]:
    return {f".{name}": getattr(value, name) for name in names}, tuple(names)


@dataclass(frozen=True)
class _Keys:
    """Leaves come in sorted order; a rebuilt mapping gets its own order back."""

    ordered: tuple[Any, ...]
    original: tuple[Any, ...] = field(compare=False)
    default_factory: Any = field(compare=False)


def _split_mapping(value: Mapping[Any, Any]) -> tuple[dict[str, Any], Any]:
    try:
        keys = sorted(value)
    except TypeError:
        keys = sorted(value, key=repr)
    context = _Keys(tuple(keys), tuple(value), getattr(value, "default_factory", None))
    return {f"[{key!r}]": value[key] for key in keys}, context


def _join_mapping(cls: Any, children: list[Any], keys: _Keys) -> Any:
    by_key = dict(zip(keys.ordered, children, strict=True))
    items = {key: by_key[key] for key in keys.original}
    if issubclass(cls, defaultdict):
        return cls(keys.default_factory, items)
    try:
        # transformers' outputs are mappings and dataclasses at once.
        return cls(**items) if hasattr(cls, "__dataclass_fields__") else cls(items)
    except TypeError:
        return items


def _join_dataclass(cls: Any, children: list[Any], names: tuple[str, ...]) -> Any:
    value = object.__new__(cls)  # __post_init__ has already done its work on these values
    for name, child in zip(names, children, strict=True):
        object.__setattr__(value, name, child)
    return value


def _size_tensor(size: Any) -> torch.Tensor:
    if isinstance(size, torch.Tensor):
        return size
    if all(isinstance(side, torch.Tensor) for side in size):
        return torch.stack(list(size))  # while tracing, so that it is no constant
    return torch.tensor(size)


def _split_instances(value: Any) -> tuple[dict[str, Any], Any]:
    parts, names = _named(value, sorted(value.get_fields()))
    return {**parts, ".image_size": _size_tensor(value.image_size)}, names


def _join_instances(cls: Any, children: list[Any], names: tuple[str, ...]) -> Any:
    return cls(children[-1], **dict(zip(names, children[:-1], strict=True)))


def _split_images(attribute: str) -> Callable[[Any], tuple[dict[str, Any], Any]]:
    def split(value: Any) -> tuple[dict[str, Any], Any]:
        sizes = [_size_tensor(size) for size in value.image_sizes]
        return {f".{attribute}": getattr(value, attribute), ".image_sizes": sizes}, None

    return split


def _join_images(cls: Any, children: list[Any], _: None) -> Any:
    images, sizes = children
    return cls(images, [tuple(s if torch.jit.is_tracing() else s.tolist()) for s in sizes])


def _split_polygons(value: Any) -> tuple[dict[str, Any], Any]:
    polygons = [[torch.from_numpy(points) for points in instance] for instance in value.polygons]
    return {".polygons": polygons}, None


def _wrap(cls: Any, children: list[Any], _: Any) -> Any:
    return cls(children[0])


_SEQUENCE = _Codec(lambda value: (_indexed(value), None), lambda cls, children, _: cls(children))
_NAMED_TUPLE = _Codec(lambda value: _named(value, value._fields), lambda cls, c, _: cls._make(c))
_MAPPING = _Codec(_split_mapping, _join_mapping)
_DATACLASS = _Codec(
    lambda value: _named(value, [f.name for f in dataclasses.fields(value)]), _join_dataclass
)
_TENSOR_HOLDER = _Codec(lambda value: _named(value, ["tensor"]), _wrap)
_REGISTERED[Call] = _Codec(
    lambda call: _named(call, ["args", "kwargs"]), lambda cls, c, _: cls(*c[0], **c[1])
)
_BY_NAME = {
    "detectron2.Boxes": _TENSOR_HOLDER,  # RotatedBoxes derives from it
    "detectron2.BitMasks": _TENSOR_HOLDER,
    "detectron2.ROIMasks": _TENSOR_HOLDER,
    "detectron2.Keypoints": _TENSOR_HOLDER,
    "detectron2.PolygonMasks": _Codec(_split_polygons, _wrap),
    "detectron2.Instances": _Codec(_split_instances, _join_instances),
    "detectron2.ImageList": _Codec(_split_images("tensor"), _join_images),
    "torchvision.ImageList": _Codec(_split_images("tensors"), _join_images),
}
