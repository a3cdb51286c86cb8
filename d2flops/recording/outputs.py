"""The shapes that each module returns."""

from typing import Any

from d2flops.recording.events import OutputShapes
from d2flops.torch_utils import private
from d2flops.torch_utils.objects import tensors_in

_MOST_SHAPES = 16


class Outputs:
    """A module may return several tensors, or run several times, as a head does on a pyramid."""

    def __init__(self) -> None:
        self._shapes: dict[str, dict[tuple[int, ...], None]] = {}

    def saw(self, module: str, result: Any) -> None:
        with private.no_function_modes():
            shapes = [tuple(tensor.shape) for tensor in tensors_in(result) if not tensor.is_nested]
        if shapes:
            self._shapes.setdefault(module, {}).update(dict.fromkeys(shapes))

    def event(self) -> OutputShapes:
        return OutputShapes(
            tuple((name, tuple(shapes)[:_MOST_SHAPES]) for name, shapes in self._shapes.items())
        )
