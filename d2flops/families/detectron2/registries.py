"""Building with a project's own registries, which it keeps beside detectron2's of the same name.

Such a project copies detectron2's `build_model`, so that a stock name, such as GeneralizedRCNN,
means a class of its own. detectron2's `build_model` would build the stock one.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any
from unittest.mock import patch

from torch import nn

from d2flops.settings import name_of


def _registries_in(modules: Iterable[ModuleType]) -> list[Any]:
    from fvcore.common.registry import Registry

    values = (value for module in modules for value in getattr(module, "__dict__", {}).values())
    return list({id(value): value for value in values if type(value) is Registry}.values())


@contextmanager
def registries_of(project: Iterable[ModuleType]) -> Iterator[list[Any]]:
    """In this block detectron2's registries hold the project's entries too. Yields those."""
    import detectron2.modeling  # noqa: F401  (it makes the registries)

    own = _registries_in(project)
    library = (m for name, m in list(sys.modules.items()) if name.startswith("detectron2.modeling"))
    stock = {one._name: one for one in _registries_in(library if own else ())}
    entries: list[Any] = []
    with ExitStack() as stack:
        for registry in own:
            if stock.get(registry._name, registry) is not registry:
                stack.enter_context(patch.dict(stock[registry._name]._obj_map, dict(registry)))
                entries += dict(registry).values()
        yield entries


def notes_on_registries(model: nn.Module, entries: list[Any]) -> list[str]:
    """Say which of the model's classes came from the project's own registries."""
    classes = set(map(type, model.modules()))
    used = [name_of(entry).replace(":", ".") for entry in entries if entry in classes]
    return [f"{name} is from the project's own registry" for name in used]
