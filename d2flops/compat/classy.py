"""A drop-in for Classy Vision's profiler and its `ModelComplexityHook`."""

import importlib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from d2flops.compat._layers import Layer, blank_input, walk, window
from d2flops.errors import Error
from d2flops.torch_utils.call import Call

__all__ = [
    "ClassyProfilerNotImplementedError",
    "ModelComplexityHook",
    "compute_activations",
    "compute_flops",
    "count_params",
]

_logger = logging.getLogger(__name__)

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_FREE = (nn.Dropout, nn.Identity, nn.Sequential)
_ONE_PER_ELEMENT = (nn.ReLU, nn.ReLU6, nn.Tanh, nn.Sigmoid, nn.Softmax, nn.SiLU)
_TWO_PER_ELEMENT = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.LayerNorm)
_POOLS = {nn.AvgPool2d: 2, nn.MaxPool2d: 2, nn.AvgPool3d: 3, nn.MaxPool3d: 3}


class ClassyProfilerNotImplementedError(Error, NotImplementedError):
    """A leaf layer has no price."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(
            f"Profiling not implemented for module: {module}. Give it a flops(self, x) method, "
            "or count the model with d2flops.analyze."
        )
        self.module = module


def _has_method(name: str) -> Callable[[nn.Module], bool]:
    return lambda module: callable(getattr(module, name, None))


def _flops(layer: Layer) -> int:
    module = layer.module
    if _has_method("flops")(module):
        return int(module.flops(*layer.args))
    if isinstance(module, _CONVOLUTIONS):
        return layer.macs
    if isinstance(module, (*_ONE_PER_ELEMENT, *_TWO_PER_ELEMENT)):
        return layer.input.numel() * (2 if isinstance(module, _TWO_PER_ELEMENT) else 1)
    for pool, dimensions in _POOLS.items():
        if isinstance(module, pool):
            pooled = layer.output[0] if isinstance(layer.output, tuple) else layer.output
            return pooled.numel() * window(layer.module.kernel_size, dimensions)
    if isinstance(module, nn.AdaptiveAvgPool2d | nn.AdaptiveAvgPool3d):
        sides = zip(layer.input.shape[2:], layer.output.shape[2:], strict=True)
        windows = [before - after + 1 for before, after in sides]
        if min(windows) > 0:
            return layer.output.numel() * math.prod(windows)
    elif isinstance(module, (nn.Linear, *_FREE)) or next(module.children(), None) is not None:
        return layer.macs + layer.bias
    raise ClassyProfilerNotImplementedError(module)


def _inputs(model: nn.Module, shape: Any, key: Any) -> Any:
    if isinstance(shape, Mapping):
        return {name: _inputs(model, inner, key) for name, inner in shape.items()}
    if isinstance(key, list):
        return {name: blank_input(model, inner) for name, inner in zip(key, shape, strict=False)}
    return {key: blank_input(model, shape)} if key else blank_input(model, shape)


def _total(
    model: nn.Module, shape: Any, key: Any, method: str, price: Callable[[Layer], int]
) -> Any:
    """Sum `price` over the layers, but not inside a module that has its own `method`."""
    if not isinstance(shape, Sequence | Mapping):
        return None  # as Classy Vision does for a model without an input shape
    counts: list[int] = []
    call = Call(_inputs(model, shape, key))
    walk(model, call, lambda layer: counts.append(price(layer)), _has_method(method))
    return sum(counts)


def compute_flops(model: nn.Module, input_shape: Any = (3, 224, 224), input_key: Any = None) -> int:
    """Classy Vision's FLOPs for a batch of one. A module's own `flops` replaces its subtree."""
    return _total(model, input_shape, input_key, "flops", _flops)


def compute_activations(
    model: nn.Module,
    input_shape: Any = (3, 224, 224),
    input_key: Any = None,
    *,
    include_linear: bool = False,
) -> int:
    """Outputs of convolutions, as up to Classy Vision 0.6. `include_linear` gives 0.7's."""
    counted = (*_CONVOLUTIONS, nn.Linear) if include_linear else _CONVOLUTIONS

    def activations(layer: Layer) -> int:
        if _has_method("activations")(layer.module):
            return int(layer.module.activations(layer.output, *layer.args))
        return layer.output.numel() if isinstance(layer.module, counted) else 0

    return _total(model, input_shape, input_key, "activations", activations)


def count_params(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def _on_task(compute: Callable[..., int], task: Any) -> int:
    """Call `compute` on a task's model, with the input that the task describes."""
    model = task.base_model
    try:
        shape = task.config["HOOKS"]["MODEL_COMPLEXITY"]["INPUT_SHAPE"]  # VISSL
    except (AttributeError, KeyError, TypeError):
        shape = model.input_shape
    return compute(model, shape, getattr(model, "input_key", None))


class ModelComplexityHook:
    """Logs a task's FLOPs, activations and parameters when training starts. It never raises."""

    def __init__(self) -> None:
        # Classy Vision's task takes only its own `ClassyHook`s. Other trainers do without it.
        with suppress(ImportError):
            importlib.import_module("classy_vision.hooks").ClassyHook.register(ModelComplexityHook)
        self.num_flops: int | None = None
        self.num_activations: int | None = None
        self.num_parameters: int | None = None

    def on_start(self, task: Any, local_variables: Any = None) -> None:
        def attempt(name: str, count: Callable[[], int]) -> int:
            try:
                return count() or 0
            except Exception as error:
                _logger.warning("Could not compute the model's %s: %s", name, error)
                return 0

        self.num_parameters = attempt("parameters", lambda: count_params(task.base_model))
        self.num_flops = attempt("FLOPs", lambda: _on_task(compute_flops, task))
        self.num_activations = attempt("activations", lambda: _on_task(compute_activations, task))
        _logger.info("Number of parameters in model: %d", self.num_parameters)
        _logger.info("FLOPs for forward pass: %d MFLOPs", self.num_flops // 10**6)
        _logger.info("Number of activations in model: %d", self.num_activations)

    def get_summary(self) -> dict[str, float]:
        return {
            "FLOPS(M)": (self.num_flops or 0) / 1e6,
            "num_activations(M)": (self.num_activations or 0) / 1e6,
            "num_parameters(M)": (self.num_parameters or 0) / 1e6,
        }

    # The rest is what a Classy Vision task calls on each of its hooks.

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    on_phase_start = on_forward = on_loss_and_meter = on_backward = on_update = _nothing
    on_step = on_phase_end = on_end = set_classy_state = _nothing

    def get_classy_state(self) -> dict[str, Any]:
        return {}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "ModelComplexityHook":
        return cls(**config)

    @classmethod
    def name(cls) -> str:
        return cls.__name__
