"""Guarding a model: whatever happens in `with guarded(...)`, it and the process are restored.

Inside that block the caller may rewire the model, and wraps each execution in `ModelGuard.run`.
docs/python-api.md lists what is restored, under "What is left as it was".
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

from d2flops.errors import InputError
from d2flops.guard.randomness import Generators, same_randomness_after
from d2flops.guard.shared_caches import SharedCaches
from d2flops.guard.snapshot import Snapshot, WriteWatch
from d2flops.guard.train_mode import notes_on_skipped_methods, set_mode
from d2flops.render.notes import note_text
from d2flops.torch_utils import private
from d2flops.torch_utils.call import first_float_weight, require_module
from d2flops.torch_utils.devices import cuda_on_cpu, made_current, needs_no_gpu
from d2flops.torch_utils.interrupts import SafeInterrupts
from d2flops.torch_utils.objects import map_tensors
from d2flops.torch_utils.wrappers import PARALLEL_WRAPPERS, is_compiled

#: Gives a context in which a run cannot reach the state that libraries keep, such as their logs.
LibraryContext = Callable[[], AbstractContextManager[Any]]

# Random generators and the wrapped autograd functions belong to the whole process.
_ONE_AT_A_TIME = threading.RLock()
# The kind of sharding, by the name of a class that a module or a weight derives from.
_SHARDING = {
    "FSDPModule": "FSDP",
    "FullyShardedDataParallel": "FSDP",
    "DTensor": "tensor parallelism or FSDP",
    "ShardedTensor": "sharded tensors",
    "ZeROOrderedDict": "ZeRO-3",
}


class ModelGuard:
    """A model and its saved state, which `guarded` yields and finally restores."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        #: Whatever runs the model must call `before_write` on this or on a later snapshot.
        self.snapshot = Snapshot(model, copy_buffers=True)
        self.caches = SharedCaches(model)
        #: The random generators that the model may use. They are not reset between runs.
        self.generators = Generators([*self.snapshot.held_objects, *self.caches.held_objects])
        self.generators.remember(self.generators.own)
        #: Each run is a frame of a sequence, and starts from the state that the last one left.
        self.keeps_state = False

    @contextmanager
    def keeping_state(self) -> Iterator[None]:
        """The context for a sequence. It restores the caches at its end, and not after each run."""
        with patch.object(self, "keeps_state", True), self.caches.rolled_back():
            yield

    @contextmanager
    def run(self, inputs: Any, libraries: LibraryContext, adds_mode: bool = True) -> Iterator[bool]:
        """The context for one run of the model: eager, without collectives, and without logging.

        The caller gives the model copies of the tensors. The rest of `inputs` is restored here.
        Yields whether calls for a GPU are sent to the CPU; `cuda_on_cpu` describes `adds_mode`.
        """
        with ExitStack() as stack:
            stack.enter_context(SafeInterrupts())
            given = Snapshot(inputs, copy_buffers=True)
            stack.callback(given.restore)
            self.generators.remember(given.held_objects)
            if not self.keeps_state:
                stack.enter_context(self.caches.rolled_back())
            stack.enter_context(libraries())
            stack.enter_context(_plain_torch())
            if is_on_cpu := needs_no_gpu(self.model, inputs):
                stack.enter_context(cuda_on_cpu(adds_mode))
            yield is_on_cpu

    @contextmanager
    def undisturbed(self, libraries: LibraryContext) -> Iterator[None]:
        """The context for any number of unrecorded runs, with torch's settings as they are."""
        self.snapshot.copy_everything()  # as nothing will call `before_write`
        with self.caches.rolled_back(), libraries(), _without_process_group():
            yield


@contextmanager
def guarded(model: nn.Module, training: bool | None, is_eager: bool = True) -> Iterator[ModelGuard]:
    """Guard the model for the block, in train or eval mode, or in its current one for None.

    Parallel wrappers call their module directly, and so does `torch.compile`'s if `is_eager`.
    """
    require_module(model)
    refuse_if_sharded(model)
    device = first_float_weight(model).device
    with _ONE_AT_A_TIME, SafeInterrupts(), same_randomness_after(), made_current(device):
        guard = ModelGuard(model)
        try:
            if training is not None:
                with WriteWatch(guard.snapshot):  # `train()` may be overridden to merge weights
                    set_mode(model, training, guard.snapshot.modules)
            for module in model.modules():
                is_a_deepspeed_engine = type(module).__name__ == "DeepSpeedEngine"
                if isinstance(module, PARALLEL_WRAPPERS):
                    vars(module)["forward"] = partial(_forward_alone, module)
                elif is_a_deepspeed_engine or (is_eager and is_compiled(module)):
                    vars(module)["forward"] = next(module.children()).__call__
            yield guard
        finally:
            guard.generators.restore_remembered()
            guard.snapshot.restore()


def guarded_for_inference(model: nn.Module) -> AbstractContextManager[ModelGuard]:
    """`guarded` in eval mode, for a caller with no report: notes are issued as warnings."""
    for note in notes_on_skipped_methods(model, training=False):
        warnings.warn(note_text(note), stacklevel=2)
    return guarded(model, training=False)


def _forward_alone(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """A parallel wrapper's forward without its threads and collectives."""
    if wrapper.device_ids:
        device = next(wrapper.module.parameters(), torch.empty(0)).device
        args, kwargs = map_tensors((args, kwargs), lambda tensor, _: tensor.to(device))
    return wrapper.module(*args, **kwargs)


@contextmanager
def _without_process_group() -> Iterator[None]:
    """Hide the group, so that synchronised norms and losses take their single-process path."""
    with ExitStack() as stack:
        if _has_other_ranks():
            stack.callback(setattr, dist.GroupMember, "WORLD", dist.GroupMember.WORLD)
            dist.GroupMember.WORLD = None
        yield


@contextmanager
def _plain_torch() -> Iterator[None]:
    """Turn off the settings of torch that would hide operators from us, or change them."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.jit.optimized_execution(False))
        stack.enter_context(private.eager_only())
        # A backward pass in a device's own thread would run outside our modes.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        # On a GPU, deterministic ROI Align is a function that needs compiling to fit in memory.
        stack.enter_context(private.nondeterministic_kernels())
        stack.enter_context(_without_process_group())
        # TransformerEncoder's fast path drops padded tokens, so a count would vary with grad mode.
        attention = torch.backends.mha
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        # Autocast's cached weights would outlive the run, with or without the wrong graph.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


def refuse_if_sharded(model: nn.Module) -> None:
    """Raise if the model's weights are spread over processes.

    Its wrapper keeps state of its own, which a count would spoil, and its layers wait for the other
    ranks, which may not be counting.
    """
    for name, module in model.named_modules():
        if technique := _sharding_of(module):
            subject = f"The module {name}" if name else "The model"
            raise InputError(
                f"{subject} is spread over processes by {technique}, and counting it "
                "could disturb its training. Count the model before you wrap it, or build another."
            )


def _sharding_of(module: nn.Module) -> str | None:
    weights = list(module.parameters(recurse=False))
    for kind in {type(item) for item in (module, private.parameter_slots(module), *weights)}:
        for base in kind.__mro__:
            if base.__name__ in _SHARDING:
                return _SHARDING[base.__name__]
            if base.__module__ == "torch.distributed._composable.replicate":
                return "`replicate`"
    if private.is_managed_by_fsdp(module):  # a part of a sharded model
        return "FSDP"
    # Megatron marks its weights in a single process too.
    is_split = any(getattr(weight, "tensor_model_parallel", False) for weight in weights)
    if is_split and _has_other_ranks():
        return "tensor parallelism"
    return None


def _has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
