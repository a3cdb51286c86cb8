"""The random generators of Python, NumPy and torch: seeding them, and putting them back."""

import pickle
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from d2flops.runtime import private


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


class Generators:
    """The process-wide generators, and those among some objects that a model refers to."""

    def __init__(self, objects: Iterable[Any]) -> None:
        kinds = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
        self._own = list({id(item): item for item in objects if type(item) in kinds}.values())
        self.has_own = bool(self._own)
        self._all: list[Any] = [random, np.random, torch.default_generator, *self._own]
        if torch.cuda.is_initialized():
            self._all += torch.cuda.default_generators

    def own_state(self) -> bytes:
        """That of the model's own generators, which seeding the process does not reach."""
        return _dump(self._own)

    def state(self) -> bytes:
        """Equal at two times only if none was drawn from in between."""
        return _dump(self._all)

    def restore(self, state: bytes) -> None:
        for generator, saved in zip(self._all, pickle.loads(state), strict=True):
            if isinstance(generator, torch.Generator):
                generator.set_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8))
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = saved
            else:
                (getattr(generator, "set_state", None) or generator.setstate)(saved)


def _dump(generators: list[Any]) -> bytes:
    """As bytes, since NumPy's states hold arrays, which `==` cannot compare."""
    return pickle.dumps(list(map(_state_of, generators)))


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        with private.no_function_modes(), private.no_dispatch():
            return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return (getattr(generator, "get_state", None) or generator.getstate)()


@contextmanager
def same_randomness_after() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices=list(gpus)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
