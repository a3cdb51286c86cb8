"""Finding how many channels a model's images have, from its first convolution."""

from contextlib import suppress
from itertools import islice
from typing import Any

import torch

from d2flops.families.registry import isolated_libraries
from d2flops.families.subject import Subject
from d2flops.guard.model_guard import guarded
from d2flops.guard.snapshot import WriteWatch
from d2flops.torch_utils.call import as_call, first_float_weight
from d2flops.torch_utils.operators import operator_of

_MOST_CANDIDATES = 4
_MOST_CHANNELS = 512
_ORIGINAL = (224, 224)
_CONVOLUTIONS = ("aten::convolution", "aten::_convolution")


class _FirstConvolution(WriteWatch):
    """Ends a run at its first convolution, and notes whether that could take its input."""

    fits = False

    def dispatch(self, overload: Any, args: Any, kwargs: Any) -> Any:
        if operator_of(overload).name not in _CONVOLUTIONS:
            return super().dispatch(overload, args, kwargs)
        features, weight, is_transposed, groups = args[0], args[1], args[6], args[8]
        self.fits = features.shape[1] == (
            len(weight) if is_transposed else weight.shape[1] * groups
        )
        raise RuntimeError("The first convolution has been reached.")


def other_channels(subject: Subject, shape: tuple[int, int] | None) -> int | None:
    """The channels that the model takes, if they are not those that its family would give it.

    The weights only suggest a number. A model may fold pixels into channels, add some, or list its
    head first, so each number is tried, and the family's own goes first.
    """
    kernels = (w for w in subject.model.parameters() if not torch.nn.parameter.is_lazy(w))
    widths = dict.fromkeys(weight.shape[1] for weight in kernels if weight.ndim == 4)
    if next(iter(widths), subject.channels) == subject.channels:
        return None
    others = islice((width for width in widths if width <= _MOST_CHANNELS), _MOST_CANDIDATES)
    found = next((n for n in (subject.channels, *others) if _takes(subject, n, shape)), None)
    return None if found == subject.channels else found


def _takes(subject: Subject, channels: int, shape: tuple[int, int] | None) -> bool:
    weight = first_float_weight(subject.model)
    dtype = weight.dtype if subject.pixel_type.is_floating_point else subject.pixel_type
    with guarded(subject.runnable, training=False) as guard:
        watch = _FirstConvolution(guard.snapshot)
        with suppress(Exception):  # a model that fails anyway will say why when it is counted
            subject.adjust("measured", shape)
            size = shape or subject.input_size(_ORIGINAL)
            image = torch.zeros(channels, *size, dtype=dtype, device=weight.device)
            call = as_call(subject.call(image, size, None))
            with guard.run(call, isolated_libraries), torch.no_grad(), watch:
                guard.model(*call.args, **call.kwargs)
    return watch.fits
