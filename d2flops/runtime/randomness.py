"""The process-wide random generators of Python, NumPy and torch."""

import random
from collections.abc import Iterator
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


def randomness() -> tuple[Any, ...]:
    """Equal at two times only if no generator was drawn from in between."""
    numpy_state: Any = np.random.get_state()
    with private.no_function_modes(), private.no_dispatch():
        torch_state = torch.get_rng_state().numpy().tobytes()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2], torch_state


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
