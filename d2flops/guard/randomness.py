"""The random generators of Python, NumPy and torch: seeding them, and putting them back."""

import pickle
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any, cast

import numpy as np
import torch

from d2flops.torch_utils import private
from d2flops.torch_utils.interrupts import SafeInterrupts

# `from random import random` gives a model's file a method of a process-wide generator.
_BEHIND_PLAIN_FUNCTIONS = {id(cast(Any, draw).__self__) for draw in (random.random, np.random.rand)}


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def _with_owners(objects: Iterable[Any]) -> Iterator[Any]:
    """The objects, and those behind an `rng.uniform` or a `partial(rand, generator=g)` in them."""
    for item in objects:
        yield item
        if type(item) is partial:
            yield from _with_owners([item.func, *item.args, *item.keywords.values()])
        elif type(item) is MethodType or type(item) is BuiltinMethodType:
            yield item.__self__
            if not isinstance(item.__self__, ModuleType):
                yield from getattr(item.__self__, "__dict__", {}).values()


def _generators_among(objects: Iterable[Any]) -> list[Any]:
    kinds = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
    found = {id(item): item for item in _with_owners(objects) if issubclass(type(item), kinds)}
    own = (item for key, item in found.items() if key not in _BEHIND_PLAIN_FUNCTIONS)
    return [item for item in own if not isinstance(item, random.SystemRandom)]


class Generators:
    """The process-wide generators, and those among some objects that a model refers to."""

    def __init__(self, objects: Iterable[Any]) -> None:
        #: The model's own generators, which seeding the process does not reach.
        self.own = _generators_among(objects)
        gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        self._all = [random, np.random, torch.default_generator, *gpus, *self.own]
        self._first_states: dict[int, tuple[Any, Any]] = {}

    def own_state(self) -> bytes:
        return _dump(self.own)

    def state(self) -> bytes:
        """The states of all of them, which are equal at two times only if none was drawn from."""
        return _dump(self._all)

    def restore(self, state: bytes) -> None:
        for generator, saved in zip(self._all, pickle.loads(state), strict=True):
            _set_state(generator, saved)

    def remember(self, objects: Iterable[Any]) -> None:
        """Save the state of each new generator among the objects. Any sample may bring some."""
        for generator in _generators_among(objects):
            self._first_states.setdefault(id(generator), (generator, _state_of(generator)))

    def restore_remembered(self) -> None:
        for generator, state in self._first_states.values():
            _set_state(generator, state)


def _dump(generators: list[Any]) -> bytes:
    """Their states as bytes, since NumPy's hold arrays, which `==` cannot compare."""
    return pickle.dumps(list(map(_state_of, generators)))


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        with private.no_function_modes(), private.no_dispatch():
            return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return (getattr(generator, "get_state", None) or generator.getstate)()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (getattr(generator, "set_state", None) or generator.setstate)(state)


@contextmanager
def same_randomness_after() -> Iterator[None]:
    """Restore the process-wide generators when the block ends."""
    with SafeInterrupts():
        generators, cuda_had_started = Generators(()), torch.cuda.is_initialized()
        before = generators.state()
        try:
            yield
        finally:
            generators.restore(before)
            if torch.cuda.is_initialized() and not cuda_had_started:
                # It had no state to save. `torch.manual_seed` would have started it with this.
                torch.cuda.manual_seed_all(torch.initial_seed())
