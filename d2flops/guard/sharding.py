"""Refusing a model whose weights are spread over processes.

Its wrapper keeps state of its own, which a count would spoil, and its layers wait for the other
ranks, which may not be counting.
"""

import torch.distributed as dist
from torch import nn

from d2flops.errors import InputError
from d2flops.torch_utils import private

# The kind of sharding, by the name of a class that a module or a weight derives from.
_TECHNIQUES = {
    "FSDPModule": "FSDP",
    "FullyShardedDataParallel": "FSDP",
    "DTensor": "tensor parallelism or FSDP",
    "ShardedTensor": "sharded tensors",
    "ZeROOrderedDict": "ZeRO-3",
}


def refuse_if_sharded(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if technique := _technique_of(module):
            subject = f"The module {name}" if name else "The model"
            raise InputError(
                f"{subject} is spread over processes by {technique}, and counting it "
                "could disturb its training. Count the model before you wrap it, or build another."
            )


def _technique_of(module: nn.Module) -> str | None:
    weights = list(module.parameters(recurse=False))
    for kind in {type(item) for item in (module, private.parameter_slots(module), *weights)}:
        for base in kind.__mro__:
            if base.__name__ in _TECHNIQUES:
                return _TECHNIQUES[base.__name__]
            if base.__module__ == "torch.distributed._composable.replicate":
                return "`replicate`"
    if private.is_managed_by_fsdp(module):  # a part of a sharded model
        return "FSDP"
    # Megatron marks its weights in a single process too.
    is_split = any(getattr(weight, "tensor_model_parallel", False) for weight in weights)
    if is_split and has_other_ranks():
        return "tensor parallelism"
    return None


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
