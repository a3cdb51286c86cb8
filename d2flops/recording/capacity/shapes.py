"""An operator's output shapes, from torch's meta device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from d2flops.recording.capacity.placeholders import Spec, dense_spec, spec_of
from d2flops.torch_utils.operators import Operator, flat_tensors

_MOST_REMEMBERED = 50_000
_UPSAMPLING = ("aten::upsample_nearest2d", "aten::upsample_bilinear2d")
_NUMBERS = (int, float, bool)


def map_arguments(value: Any, convert: Callable[[Any], Any], kind: type = Tensor) -> Any:
    """Convert each `kind` among an operator's arguments or results."""
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, list | tuple):
        converted = [map_arguments(item, convert, kind) for item in value]
        return converted if isinstance(value, list) else tuple(converted)
    if isinstance(value, dict):
        return {key: map_arguments(item, convert, kind) for key, item in value.items()}
    return value


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _key(values: Any, pointwise: bool) -> tuple[Any, ...]:
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _NUMBERS:
            # The value of an element-wise operator's scalar cannot change the output's shape.
            key.append(kind if pointwise else (kind, value))
        elif isinstance(value, Tensor):
            key.append((value.shape, value.stride(), value.dtype))
        else:
            key.append(_key(value, pointwise) if kind is list or kind is tuple else value)
    return tuple(key)


def _is_row_major(tensor: Tensor) -> bool:
    steps = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return steps == sorted(steps, reverse=True)


class ShapeInference:
    """Asks the meta device, and remembers its answers from one run to the next."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}
        self._patterns: dict[Any, Any] = {}

    def outputs(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        """The result with a `Spec` for each tensor. NotImplementedError if meta cannot tell."""
        key = operator, _key(args, operator.is_pointwise), _key(kwargs.items(), False)
        known = self._known.get(key)
        if known is None:
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            known = self._by_pattern(operator, args, kwargs) or self._infer(operator, args, kwargs)
            self._known[key] = known
        return known

    def _by_pattern(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        """Meta kernels in Python are slow, and these need asking only once for all sizes."""
        if operator.name == "aten::convolution":
            return self._convolution(operator, args, kwargs)
        if operator.name in _UPSAMPLING and args[0].is_contiguous() and args[0].ndim == 4:
            sides = args[1]  # the other overload takes scales, and has None here
            if sides and len(sides) == 2 and min(sides) > 0 and min(args[0].shape[1:]) > 0:
                return dense_spec((*args[0].shape[:2], *sides), args[0].dtype)
        is_norm = operator.name == "aten::native_batch_norm"
        if not (is_norm or operator.is_pointwise) or operator.mutates:
            return None
        tensors = flat_tensors((*args, *kwargs.values()))
        if not tensors or not all(map(_is_row_major, tensors)):
            return None
        shape = args[0].shape if is_norm else np.broadcast_shapes(*(t.shape for t in tensors))
        types = map_arguments(
            (args, kwargs), lambda tensor: (tensor.dtype, tensor.ndim > 0 or None)
        )
        key = (
            operator,
            _key(types[0], True),
            _key(types[1].items(), False),
            is_norm and (shape[1], args[5]),
        )
        if key not in self._patterns:
            self._patterns[key] = self._infer(operator, args, kwargs)
        pattern = self._patterns[key]
        if is_norm:
            return dense_spec(shape, pattern[0].dtype), *pattern[1:]
        return dense_spec(shape, pattern.dtype) if type(pattern) is Spec else None

    def _convolution(self, operator: Operator, args: Any, kwargs: Any) -> Spec | None:
        """The meta device checks a layer once. For other image sizes, arithmetic will do."""
        x, weight, _bias, stride, padding, dilation, transposed = args[:7]
        settings = (x.shape[2:], weight.shape[2:], stride, padding, dilation)
        is_usual = len({len(setting) for setting in settings}) == 1 and not transposed
        if not (is_usual and x.numel() and x.is_contiguous() and weight.is_contiguous()):
            return None
        sides = [
            (side + 2 * pad - spacing * (kernel - 1) - 1) // step + 1
            for side, kernel, step, pad, spacing in zip(*settings, strict=True)
        ]
        if min(sides) <= 0:
            return None
        key = operator, x.shape[1], x.dtype, _key(args[1:], False)
        if key not in self._patterns:
            self._patterns[key] = self._infer(operator, args, kwargs)
        return dense_spec((len(x), len(weight), *sides), self._patterns[key].dtype)

    def _infer(self, operator: Operator, args: Any, kwargs: Any) -> Spec | Any:
        args, kwargs = map_arguments((args, kwargs), _on_meta)
        if any(argument.name == "device" for argument in operator.arguments[len(args) :]):
            kwargs["device"] = torch.device("meta")
            kwargs.pop("pin_memory", None)
        return map_arguments(operator.overload(*args, **kwargs), spec_of)
