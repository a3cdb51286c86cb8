"""Taking unknown tensors out of caches that live outside the model, on classes and in globals."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from d2flops.runtime.objects import tensors_in

_ABSENT = object()


class SharedCaches:
    """The namespaces of a model's classes, and of the Python modules that define them."""

    def __init__(self, model: nn.Module) -> None:
        classes = {cls for module in model.modules() for cls in type(module).__mro__}
        classes = {cls for cls in classes if cls.__module__.partition(".")[0] != "torch"} - {object}
        files = {sys.modules.get(cls.__module__) for cls in classes} - {None}
        self._before = [(owner, dict(vars(owner))) for owner in classes | files]

    def evict(self, is_unknown: Callable[[Tensor], Any]) -> None:
        def is_stale(value: Any) -> bool:
            return any(map(is_unknown, tensors_in(value)))

        for owner, before in self._before:
            for name, value in list(vars(owner).items()):
                value = getattr(value, "__func__", value) if type(value) is staticmethod else value
                if name.startswith("__"):
                    continue
                if hasattr(type(value), "cache_clear"):
                    value.cache_clear()
                elif before.get(name, _ABSENT) is not value and is_stale(value):
                    setattr(owner, name, before[name]) if name in before else delattr(owner, name)
                elif isinstance(value, dict):
                    for key in [key for key, item in value.items() if is_stale(item)]:
                        del value[key]
                elif isinstance(value, list):
                    value[:] = [item for item in value if not is_stale(item)]
