"""Back-propagating through a guarded model: finding its loss, and sparing its own gradients."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from d2flops.torch_utils import private
from d2flops.torch_utils.objects import tensors_in


def substitute_parameters(model: nn.Module) -> dict[str, tuple[torch.Tensor, ...]]:
    """Replace each trainable parameter by a new one over the same memory, until the guard ends.

    DDP's reducer and in-backward optimizers hook the real ones, and must not see our backward pass.
    Returns `(substitute, original)` by name, since a closure may still hold the original.
    """
    leaves: dict[str, tuple[torch.Tensor, ...]] = {}
    substitutes: dict[int, torch.Tensor] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
            parameter.grad = None
            substitute = nn.Parameter(parameter.detach())
            if type(substitute) is nn.Parameter:
                substitute.__class__ = type(parameter)
            vars(substitute).update(vars(parameter))
            substitutes[id(parameter)] = substitute
            leaves[name] = substitute, parameter
    for module in model.modules():
        slots = private.parameter_slots(module)
        for name, parameter in list(slots.items()):
            if id(parameter) in substitutes:
                slots[name] = substitutes[id(parameter)]
    return leaves


def _is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1 and value.is_floating_point()


def losses_in(output: Any) -> dict[str, torch.Tensor]:
    """The terms of the loss in what a model returned, by name. Empty if it holds no loss."""
    if _is_scalar(output):
        return {"loss": output}
    total = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(total, torch.Tensor):
        return {"loss": total}
    if isinstance(output, Mapping):
        named = {str(key): tensors_in(value) for key, value in output.items()}
        if not all(_is_scalar(term) or not term.requires_grad for term in tensors_in(output)):
            named = {key: terms for key, terms in named.items() if "loss" in key.lower()}
        return {
            key if len(terms) == 1 else f"{key}[{index}]": term
            for key, terms in named.items()
            for index, term in enumerate(terms)
            if _is_scalar(term) or (term.is_floating_point() and "loss" in key.lower())
        }
    if isinstance(output, list | tuple) and output:
        if all(map(_is_scalar, output)):
            return {f"loss[{index}]": term for index, term in enumerate(output)}
        first, logged = output[0], tensors_in(output[1:])
        is_a_vector = isinstance(first, torch.Tensor) and first.ndim == 1 and first.requires_grad
        if is_a_vector and logged and not any(value.requires_grad for value in logged):
            return {"loss": first}  # (its terms, detached copies of them to log)
        return losses_in(output[0])  # (loss, predictions)
    return {}


def differentiable_results(output: Any) -> list[torch.Tensor]:
    """Where a backward pass starts: the loss or, if there is none, every output."""
    results = list(losses_in(output).values()) or tensors_in(output)
    return [result for result in results if result.requires_grad]
