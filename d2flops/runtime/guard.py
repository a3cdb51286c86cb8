"""Borrowing a model: whatever happens meanwhile, it and the process are left as found."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from d2flops.runtime.call import require_module
from d2flops.runtime.objects import map_tensors
from d2flops.runtime.randomness import Generators, same_randomness_after
from d2flops.runtime.shared_caches import SharedCaches
from d2flops.runtime.state import Snapshot, WriteWatch
from d2flops.runtime.wrappers import PARALLEL_WRAPPERS, is_compiled, unwrapped

#: Gives a context in which a run cannot reach the state that libraries keep, such as their logs.
Isolation = Callable[[], AbstractContextManager[Any]]

# Random generators and the wrapped autograd functions belong to the whole process.
_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def borrowed(model: nn.Module, training: bool | None) -> Iterator[Snapshot]:
    """The model in train or eval mode, or as it is for None, until the block ends.

    Whatever runs it must report writes to the snapshot, as `WriteWatch` does.
    """
    require_module(model)
    with _ONE_AT_A_TIME, same_randomness_after():
        snapshot = Snapshot(model, copy_buffers=True)
        generators = Generators(snapshot.held_objects())
        drawn = generators.state()
        try:
            with WriteWatch(snapshot):  # `train()` may be overridden to merge weights
                _set_mode(model, training)
            for module in model.modules():
                if isinstance(module, PARALLEL_WRAPPERS):
                    vars(module)["forward"] = partial(_forward_alone, module)
                elif is_compiled(module):
                    vars(module)["forward"] = next(module.children()).__call__
            yield snapshot
        finally:
            snapshot.restore()
            generators.restore(drawn)


def _set_mode(model: nn.Module, training: bool | None) -> None:
    # A model that is already training keeps the layers that its owner put in eval mode.
    if training is None or (training and getattr(unwrapped(model), "training", False)):
        return
    try:
        model.train(training)
    except NotImplementedError:
        pass  # an exported graph has its mode built in


def _forward_alone(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """A parallel wrapper's forward without its threads and collectives."""
    if wrapper.device_ids:
        device = next(wrapper.module.parameters(), torch.empty(0)).device
        args, kwargs = map_tensors((args, kwargs), lambda tensor, _: tensor.to(device))
    return wrapper.module(*args, **kwargs)


@contextmanager
def isolated(caches: SharedCaches, libraries: Isolation) -> Iterator[None]:
    """One run of a model: eager, in this process alone, and logging to no one."""
    with ExitStack() as stack:
        stack.enter_context(caches.rolled_back())
        stack.enter_context(libraries())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.jit.optimized_execution(False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            # Synchronised norms and losses then take their single-process path.
            stack.callback(setattr, dist.GroupMember, "WORLD", dist.GroupMember.WORLD)
            dist.GroupMember.WORLD = None
        # The encoder's fast path drops padded tokens, so a count would vary with grad mode.
        attention = torch.backends.mha
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        # Autocast's cached weights would outlive the run, with or without the wrong graph.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield
