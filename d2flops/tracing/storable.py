"""The parts of a schema, as dataclasses whose fields JSON can hold.

detectron2's `dump_dataclass` and `instantiate` then carry a schema to another process. The stored
form names these classes and `Schema`, so they must keep their names and their files.
"""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

from d2flops.errors import InputError


def restore_tuples(stored: Any, *names: str) -> None:
    """Turn these fields of a frozen dataclass back into tuples, since JSON returns lists."""

    def as_tuple(value: Any) -> Any:
        is_a_list = isinstance(value, Sequence) and not isinstance(value, str | bytes | tuple)
        return tuple(map(as_tuple, value)) if is_a_list else value

    for name in names:
        object.__setattr__(stored, name, as_tuple(getattr(stored, name)))


@dataclass(frozen=True)
class Named:
    """A class or a function, by where it is defined."""

    module: str
    name: str

    @classmethod
    def of(cls, target: Any) -> "Named":
        named = cls(getattr(target, "__module__", ""), getattr(target, "__qualname__", ""))
        vars(named)["target"] = target  # one defined inside a function could not be looked up
        return named

    @cached_property
    def target(self) -> Any:
        """The class or function itself."""
        try:
            return reduce(getattr, self.name.split("."), importlib.import_module(self.module))
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"The schema needs {self.module}.{self.name}, which cannot be imported here. "
                "Define it at the top level of a module that both processes have."
            ) from error


@dataclass(frozen=True)
class Keys:
    """The keys or field names of a container, in the order of its leaves."""

    ordered: tuple[Any, ...]
    #: The keys in the mapping's own order, which a rebuilt mapping gets back.
    original: tuple[Any, ...] = field(default=(), compare=False)
    default_factory: Named | None = field(default=None, compare=False)
    #: What a dataclass has beside its fields, such as a config's own keys.
    extras: dict[str, Any] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        restore_tuples(self, "ordered", "original")
