"""Looking through DataParallel, DistributedDataParallel and `torch.compile`."""

from collections.abc import Iterator

import torch
from torch import nn

PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class RunsAScript(nn.Module):
    """A module whose `forward` is a script's, in which the calls of its children are invisible."""


SCRIPTS = (torch.jit.ScriptModule, RunsAScript)


def is_compiled(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule"


def wrappers_of(model: nn.Module) -> Iterator[nn.Module]:
    """The parallel and compiled wrappers around the model, outermost first."""
    while isinstance(model, PARALLEL_WRAPPERS) or is_compiled(model):
        yield model
        model = next(model.children())


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DistributedDataParallel, DataParallel and `torch.compile`."""
    wrappers = list(wrappers_of(model))
    return next(wrappers[-1].children()) if wrappers else model


def bare_names(model: nn.Module) -> dict[str, str]:
    """Every name of every module, and what that name would be without the wrappers."""
    modules = dict(model.named_modules(remove_duplicate=False))
    bare = {"": ""}
    for name in filter(None, modules):
        parent, _, child = name.rpartition(".")
        wraps = isinstance(modules.get(parent), PARALLEL_WRAPPERS) or child == "_orig_mod"
        above = bare.get(parent, parent)
        bare[name] = above if wraps else f"{above}.{child}".lstrip(".")
    return bare
