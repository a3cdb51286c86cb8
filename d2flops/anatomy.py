"""`Anatomy`: which of a model's modules are its backbone, neck and head. Plain data, no torch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from d2flops.errors import InputError

USUAL_PARTS = ("backbone", "neck", "head")
#: The part that holds whatever no other part does.
OTHER = "other"
#: The row for what a module does outside its children.
OWN_WORK = "(own)"


@dataclass(frozen=True)
class Anatomy:
    """A model's parts, its box heads, and which of its inputs are pixels.

    Modules have their names in `named_modules()`, as they would be without DataParallel, DDP and
    `torch.compile`. The name "" is the whole model.
    """

    #: Each part's modules, in the order that reports list the parts. A module belongs to the part
    #: that names it, or else to the part that names the nearest module above it, or else to
    #: `OTHER`.
    parts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: Modules that are called with one row for each box. Reports say how many boxes they got.
    box_heads: Sequence[str] = ()
    #: Arguments and keys under which nothing is pixels, such as the ground truth.
    known_inputs: Sequence[str] = ()

    def __post_init__(self) -> None:
        for names in (*self.parts.values(), self.box_heads, self.known_inputs):
            if isinstance(names, str):
                raise InputError(f"An Anatomy takes lists of names. Write [{names!r}].")

    def with_parts(self, chosen: Mapping[str, Sequence[str]]) -> "Anatomy":
        """A copy in which each `chosen` module, with all inside it, has moved to the named part."""
        moved = {module for modules in chosen.values() for module in modules}

        def stays(module: str) -> bool:
            return moved.isdisjoint(ancestors(module)[:-1] or [""])

        parts = {part: list(filter(stays, modules)) for part, modules in self.parts.items()}
        for part, modules in chosen.items():
            parts.setdefault(part, []).extend(modules)
        return replace(self, parts=parts)


def ancestors(name: str) -> list[str]:
    """A dotted name and those above it, innermost first: "a.b" gives ["a.b", "a", ""]."""
    parts = name.split(".") if name else []
    return [".".join(parts[:end]) for end in range(len(parts), -1, -1)]


def own_work_of(module: str) -> str:
    """The name of the row for what a module does outside its children, such as "head.(own)"."""
    return f"{module}.{OWN_WORK}".lstrip(".")


def children_of(names: Iterable[str]) -> dict[str, list[str]]:
    """Group module names by the name of their parent."""
    children: dict[str, list[str]] = {}
    for name in filter(None, names):
        children.setdefault(name.rpartition(".")[0], []).append(name)
    return children


def largest_modules(sizes: Mapping[str, Any], most: int) -> dict[str, Any]:
    """The largest modules that do not overlap, from the size of each with its descendants.

    One with over a quarter of the whole is split into its children and its own work.
    """
    children = children_of(sizes)

    def split_up(name: str) -> dict[str, Any]:
        if name not in children or sizes[name] <= sizes[""] / 4:
            return {name or OWN_WORK: sizes[name]}
        inner = {key: size for child in children[name] for key, size in split_up(child).items()}
        return {own_work_of(name): sizes[name] - sum(inner.values())} | inner

    parts = [pair for pair in split_up("").items() if pair[1] > 0] if sizes else []
    return dict(sorted(parts, key=lambda pair: -pair[1])[:most])
