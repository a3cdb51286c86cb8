"""Any nested input or output as a flat tuple of leaves, and a schema that rebuilds it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from d2flops.errors import InputError
from d2flops.tracing.containers import codec_for
from d2flops.tracing.storable import Named, restore_tuples


@dataclass(frozen=True)
class Schema:
    """The structure of a flattened object: `schema(leaves)` rebuilds it. Compare it with `==`."""

    #: The container's class, or None for a leaf.
    kind: Named | None = None
    #: What its codec needs to rebuild it besides the children, such as a dict's keys.
    context: Any = None
    #: What each child adds to a path, such as `[0]` or `.gt_boxes`.
    labels: tuple[str, ...] = ()
    children: tuple["Schema", ...] = ()
    #: How many leaves it takes.
    size: int = 1

    def __post_init__(self) -> None:
        restore_tuples(self, "labels", "children")

    def __call__(self, values: Sequence[Any]) -> Any:
        if len(values) != self.size:
            raise InputError(f"This schema rebuilds from {self.size} values, not {len(values)}.")
        return self._build(iter(values))

    def _build(self, values: Iterator[Any]) -> Any:
        if self.kind is None:
            return next(values)
        cls = self.kind.target
        if (codec := codec_for(cls)) is None:
            raise InputError(f"Call d2flops.register_type for {cls.__name__} in this process too.")
        children = [child._build(values) for child in self.children]
        return codec.join(cls, children, self.context)

    def paths(self, root: str) -> Iterator[str]:
        """Where each leaf sits, such as `inputs[0]['instances'].gt_boxes`."""
        if self.kind is None:
            yield root
        for label, child in zip(self.labels, self.children, strict=True):
            yield from child.paths(root + label)


def flatten_to_tuple(obj: Any) -> tuple[tuple[Any, ...], Schema]:
    """Flatten a nested object into `(leaves, schema)`, such that `schema(leaves)` rebuilds it.

    It opens lists, tuples, mappings (by sorted key), dataclasses, torchvision's `ImageList`,
    detectron2's structures, and the types given to `register_type`. Anything else is a leaf.
    """
    return flatten_at(obj, "obj")


def flatten_at(obj: Any, root: str) -> tuple[tuple[Any, ...], Schema]:
    """`flatten_to_tuple`, with `root` as the object's name in error messages."""
    leaves: list[Any] = []

    def visit(value: Any, path: str, above: frozenset[int]) -> Schema:
        codec = codec_for(type(value))
        if codec is None:
            leaves.append(value)
            return Schema()
        if id(value) in above:
            raise InputError(f"{path} contains itself, so it cannot be flattened.")
        parts, context = codec.split(value)
        above |= {id(value)}
        children = tuple(visit(part, path + label, above) for label, part in parts.items())
        size = sum(child.size for child in children)
        return Schema(Named.of(type(value)), context, tuple(parts), children, size)

    schema = visit(obj, root, frozenset())
    return tuple(leaves), schema
