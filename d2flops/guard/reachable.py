"""Finding all that a model's attributes, or its inputs, lead to and that a run could change.

The search has a `reach`: how many more objects it may enter, one inside another. Containers and
plain data, such as configs, use none of it, and each `nn.Module` starts it afresh.
"""

import dataclasses
import io
import logging
import queue
import threading
from collections import deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from d2flops.torch_utils.objects import SCALARS, slots_of

# Objects of these packages belong to the process, not to the model that refers to them.
_FOREIGN = frozenset(
    """asyncio builtins concurrent dbm lightning lightning_fabric logging mlflow multiprocessing os
    pytorch_lightning queue rich shelve tarfile tensorboardX threading torch tqdm unittest wandb
    zipfile""".split()
)
# So do these, with subclasses in any package. Restoring a gzip file's checksum would corrupt it.
_FOREIGN_BASES = (type, io.IOBase, logging.Filterer, queue.Queue, threading.Thread)
_SAMPLERS = ("torch.quasirandom", "torch.utils.data.sampler")
_LONGEST_CONTAINER = 100_000
# A cache or a sampler is near its module. Further out come the trainer and the dataset.
_REACH_FROM_A_MODULE = 3
_REACH_FROM_INPUTS = 16


def _package_of(item: Any) -> str:
    return str(type(item).__module__).partition(".")[0]


def _is_foreign(item: Any) -> bool:
    if _package_of(item) in _FOREIGN:
        return type(item).__module__ not in _SAMPLERS
    return isinstance(item, _FOREIGN_BASES)


def _is_plain_data(item: Any) -> bool:
    return (
        isinstance(item, Mapping | SimpleNamespace)
        or dataclasses.is_dataclass(item)
        or _package_of(item) in ("argparse", "omegaconf")
        or "Config" in type(item).__name__
    )


class Reachable:
    """The objects that can be reached from `root`, sorted by how they are saved and restored."""

    def __init__(self, root: Any, enters_modules: bool = True) -> None:
        self.modules: list[nn.Module] = []
        #: Dicts, lists, sets and deques. An object's attributes are one of the dicts.
        self.containers: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        self.arrays: list[np.ndarray] = []
        #: Each object that keeps attributes in `__slots__`, with what those hold.
        self.slots: list[tuple[Any, dict[Any, Any]]] = []
        #: Every object that was reached, by its id.
        self.objects: dict[int, Any] = {}
        # Breadth first, so that an object is visited with the most reach that it can have.
        self._pending = deque([(root, _REACH_FROM_INPUTS)])
        while self._pending:
            item, reach = self._pending.popleft()
            if id(item) not in self.objects and (enters_modules or not isinstance(item, nn.Module)):
                self.objects[id(item)] = item
                self._visit(item, reach)

    def _follow(self, values: Any, reach: int) -> None:
        self._pending += [(value, reach) for value in values if type(value) not in SCALARS]

    def _visit(self, item: Any, reach: int) -> None:
        if isinstance(item, nn.Module):
            self._visit_module(item)
        elif isinstance(item, torch.Tensor):
            self.tensors.append(item)
            self._follow([vars(item)], 0)
        elif isinstance(item, np.ndarray):
            self.arrays.append(item)
        elif isinstance(item, dict | list | set | deque | tuple):
            if len(item) <= _LONGEST_CONTAINER:
                if not isinstance(item, tuple):
                    self.containers.append(item)
                self._follow(dict.values(item) if isinstance(item, dict) else item, reach)
            if _package_of(item) not in ("builtins", "collections"):
                self._visit_attributes(item, reach)
        elif reach and not _is_foreign(item):
            self._visit_attributes(item, reach if _is_plain_data(item) else reach - 1)

    def _visit_module(self, module: nn.Module) -> None:
        self.modules.append(module)
        self.containers.append(vars(module))
        # Hooks are not entered: whoever registered one may want to keep what it saw of the run.
        self._pending += [
            (value, 0 if name.endswith("_hooks") else _REACH_FROM_A_MODULE)
            for name, value in vars(module).items()
            if type(value) not in SCALARS
        ]
        self._visit_slots(module, _REACH_FROM_A_MODULE)
        if isinstance(module, torch.jit.ScriptModule):
            self._follow([*module.children(), *module.parameters(False), *module.buffers(False)], 0)

    def _visit_attributes(self, item: Any, reach: int) -> None:
        if type(item).__dictoffset__:
            self._follow([object.__getattribute__(item, "__dict__")], reach)
        self._visit_slots(item, reach)

    def _visit_slots(self, item: Any, reach: int) -> None:
        if slots := slots_of(item):
            self.slots.append((item, slots))
            self._follow(slots.values(), reach)
