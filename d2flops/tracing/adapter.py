"""A model with structured inputs and outputs, as a module that `torch.jit.trace` accepts."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from d2flops.errors import InputError
from d2flops.torch_utils.call import as_call, require_module
from d2flops.torch_utils.objects import map_tensors, tensors_in
from d2flops.torch_utils.wrappers import PARALLEL_WRAPPERS
from d2flops.tracing.flatten import Schema, flatten_at
from d2flops.tracing.storable import restore_tuples


@dataclass(frozen=True)
class _WithConstants:
    """A schema that takes only the tensors, and inserts the other leaves at their `positions`."""

    schema: Schema
    positions: tuple[int, ...]
    constants: tuple[Any, ...] = field(compare=False)

    def __post_init__(self) -> None:
        restore_tuples(self, "positions")

    def __call__(self, values: Sequence[Any]) -> Any:
        leaves = list(values)
        for position, constant in zip(self.positions, self.constants, strict=True):
            leaves.insert(position, map_tensors(constant, lambda tensor, _: tensor))  # a copy
        return self.schema(leaves)


class TracingAdapter(nn.Module):
    """Wraps a model so that it takes and returns flat tuples of tensors, as a trace requires.

    The model itself may take and return anything that `flatten_to_tuple` handles, such as
    detectron2's lists of dicts and `Instances`::

        adapter = TracingAdapter(model, inputs)
        traced = torch.jit.trace(adapter, adapter.flattened_inputs)
        outputs = adapter.outputs_schema(traced(*adapter.flattened_inputs))

    Args:
        model: It runs without gradients. DataParallel and DDP are taken off it.
        inputs: A tuple of the model's arguments, a `Call` with keywords, or a single argument.
        inference_func: Called as `inference_func(model, *inputs)`, in place of the model.
        allow_non_tensor: Make the values that are not tensors, among the inputs and outputs,
            constants of the trace. Otherwise they raise ValueError. This suits counting, but such
            a trace may be wrong for other inputs.

    Attributes:
        flattened_inputs: The tensors of `inputs`, to call or trace the adapter with.
        inputs_schema: Rebuilds the tuple of arguments, or the `Call`, from those tensors.
        outputs_schema: Rebuilds the model's outputs from the adapter's. None before the first
            call, and if an output keeps tensors in a type that `register_type` was not told of.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Any,
        inference_func: Callable[..., Any] | None = None,
        allow_non_tensor: bool = False,
    ) -> None:
        super().__init__()
        require_module(model)
        while isinstance(model, PARALLEL_WRAPPERS):
            model = model.module
        call = as_call(inputs)
        self.model = model
        self.training = getattr(model, "training", False)
        self.inputs = call if call.kwargs else call.args
        self.inference_func = inference_func
        self.allow_non_tensor = allow_non_tensor
        self.flattened_inputs, self.inputs_schema = self._flatten(self.inputs, "inputs")
        self.outputs_schema: Schema | _WithConstants | None = None

    def _flatten(self, value: Any, root: str) -> tuple[tuple[Any, ...], Schema | _WithConstants]:
        leaves, schema = flatten_at(value, root)
        others = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}
        if not others:
            return leaves, schema
        if not self.allow_non_tensor:
            index, leaf = next(iter(others.items()))
            raise InputError(
                f"{list(schema.paths(root))[index]} is a {type(leaf).__name__}, and a trace "
                "carries only tensors. Remove it, pass allow_non_tensor=True, or register a "
                "container type with d2flops.register_type."
            )
        tensors = tuple(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
        return tensors, _WithConstants(schema, tuple(others), tuple(others.values()))

    def forward(self, *flattened: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Run the model on tensors in the order of `flattened_inputs`, and flatten its outputs."""
        call = as_call(self.inputs_schema(flattened))
        with torch.no_grad(), _traceable_len():
            if self.inference_func is None:
                outputs = self.model(*call.args, **call.kwargs)
            else:
                outputs = self.inference_func(self.model, *call.args, **call.kwargs)
            tensors, schema = self._flatten(outputs, "outputs")
        if hidden := tensors_in(getattr(schema, "constants", ())):
            # No schema can rebuild them, but the trace would drop the work that made them.
            self.outputs_schema = None
            return (*tensors, *hidden)
        if self.outputs_schema not in (None, schema) and not self.allow_non_tensor:
            raise InputError(
                "The model's outputs changed structure between calls, which a trace cannot "
                "follow. To count such a model, use d2flops.analyze."
            )
        self.outputs_schema = schema
        return tensors


@contextmanager
def _traceable_len() -> Iterator[None]:
    """Keep the number of boxes in detectron2's heads out of the trace's constants.

    The built-in `len` turns a traced size into an int; `__len__` itself does not.
    """
    with ExitStack() as stack:
        for head in ("fast_rcnn", "mask_head", "keypoint_head"):
            module = sys.modules.get(f"detectron2.modeling.roi_heads.{head}")
            if module and torch.jit.is_tracing() and "len" not in vars(module):
                stack.enter_context(patch.object(module, "len", lambda sized: sized.__len__()))
        yield
