"""Keeping one project's edits to detectron2's global default config from another's model.

Projects edit the defaults in place when they are imported, and an import runs only once. So edits
are recorded under their owner (the package or function that made them), and replayed for each model
that has that owner among its setups. Outside d2flops the defaults hold every edit, as usual.
"""

import copy
import runpy
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any

_MODULE = "detectron2.config.defaults"
_CALLER = "the program that called d2flops"

#: The path to a key, and its new value, which may be a whole section.
Edit = tuple[tuple[str, ...], Any]

_edits_of: defaultdict[Hashable, list[Edit]] = defaultdict(list)
#: The defaults as we last left them. Any difference from these is the caller's edit.
_last_seen: Any = None


@cache
def _stock() -> Any:
    spec = find_spec(_MODULE)
    assert spec is not None and spec.origin is not None
    return runpy.run_path(spec.origin, {"__package__": spec.parent}, _MODULE + "_stock")["_C"]


def stock_defaults() -> Any:
    """A copy of the defaults as detectron2 ships them, whatever has edited them since."""
    return _stock().clone()


def edits_between(before: Any, after: Any, path: tuple[str, ...] = ()) -> Iterator[Edit]:
    for key, value in after.items():
        if isinstance(value, dict) and isinstance(before.get(key), dict):
            yield from edits_between(before[key], value, (*path, key))
        elif key not in before or before[key] != value:
            yield (*path, key), copy.deepcopy(value)


def apply_edits(cfg: Any, edits: Iterable[Edit]) -> None:
    for (*sections, key), value in edits:
        node = cfg
        for section in sections:
            node = node.setdefault(section, type(cfg)())
        node[key] = copy.deepcopy(value)


def _live() -> Any:
    """The global defaults themselves, or None until someone has imported them."""
    return getattr(sys.modules.get(_MODULE), "_C", None)


def _replace_live(content: Any) -> None:
    """Replace their content in place, since projects hold the object itself."""
    _live().clear()
    _live().update(content.clone())


@contextmanager
def defaults_of(owners: Sequence[Hashable]) -> Iterator[None]:
    """A context with only the caller's and these owners' edits. New edits are the last owner's."""
    global _last_seen
    outside = inside = None
    if _live() is not None:
        outside, inside = _live().clone(), stock_defaults()
        _edits_of[_CALLER] += edits_between(_last_seen or _stock(), outside)
        for owner in (_CALLER, *owners):
            apply_edits(inside, _edits_of.get(owner, ()))
        _replace_live(inside)
    try:
        yield
    finally:
        if _live() is not None:
            new = list(edits_between(inside or _stock(), _live()))
            _edits_of[owners[-1]] += new
            _last_seen = outside or stock_defaults()
            apply_edits(_last_seen, new)
            _replace_live(_last_seen)
