"""Keeping mmengine's global state from leaking into or out of a count.

That state is the default scope (the library whose registries are searched), the logger and the
message hub. Each of those classes keeps a dict of its instances, and the latest is the current one.
"""

import sys
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

_OURS = "d2flops"
_INSTANCES = "_instance_dict"
# The default scope that each setup module or function of the user's has chosen.
_chosen_scopes: dict[Hashable, str] = {}


def _managed_classes() -> list[Any]:
    manager = sys.modules.get("mmengine.utils.manager")
    classes = [manager.ManagerMixin] if manager else []
    for cls in classes:  # which grows meanwhile
        classes += cls.__subclasses__()
    return classes


@contextmanager
def _instances_restored() -> Iterator[None]:
    """Restore each class's instances after the block, also if that first imports mmengine."""
    before = {cls: OrderedDict(getattr(cls, _INSTANCES)) for cls in _managed_classes()}
    try:
        yield
    finally:
        for cls in _managed_classes():
            setattr(cls, _INSTANCES, before.get(cls, OrderedDict()))


def _make_current(instance: Any) -> None:
    instances = getattr(type(instance), _INSTANCES)
    instances[_OURS] = instance
    instances.move_to_end(_OURS)


def _current_scope() -> str | None:
    registry = sys.modules.get("mmengine.registry")
    scope = registry and registry.DefaultScope.get_current_instance()
    return scope.scope_name if scope else None


@cache
def _silent_logger() -> Any:
    from mmengine.logging import MMLogger

    return MMLogger(_OURS, log_level="CRITICAL")


@contextmanager
def own_state(scope: str | None = None) -> Iterator[None]:
    """Give the block a silent logger, a message hub of its own, and `scope` if that is given."""
    with _instances_restored():
        if "mmengine.logging" in sys.modules:
            from mmengine.logging import MessageHub
            from mmengine.registry import DefaultScope

            # A model may ask how far training has come. Outside a trainer, it has just begun.
            progress = {"iter": 0, "epoch": 0} | MessageHub.get_current_instance().runtime_info
            _make_current(MessageHub(_OURS, runtime_info=progress))
            _make_current(_silent_logger())
            if scope is not None:
                _make_current(DefaultScope(_OURS, scope))
        yield


@contextmanager
def scope_of(owners: Sequence[Hashable]) -> Iterator[None]:
    """Run the block in the default scope that `owners` chose, else the caller's, else "mmdet".

    `owners` are the user's setup modules and functions. A new choice is kept for the last of them.
    """
    chosen = [_chosen_scopes[owner] for owner in owners if owner in _chosen_scopes]
    with _instances_restored():
        if sys.modules.get("mmdet") or chosen:
            from mmengine.registry import DefaultScope

            scope = chosen[-1] if chosen else _current_scope()
            _make_current(DefaultScope(_OURS, scope or "mmdet"))
        before = _current_scope()
        yield
        if (after := _current_scope()) and after != before:
            # With no setup the owner is a whole family, whose models must not share a choice.
            if isinstance(owners[-1], str) or callable(owners[-1]):
                _chosen_scopes[owners[-1]] = after
