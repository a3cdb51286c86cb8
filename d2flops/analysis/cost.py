"""`analyze` and `analyze_dataset`."""

import operator
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from torch import nn

from d2flops.analysis.progress import progress
from d2flops.analysis.sample_counter import counting
from d2flops.errors import InputError
from d2flops.reports import DatasetReport, Report
from d2flops.runtime.call import as_call


def analyze(
    model: nn.Module, inputs: Any, *, mode: str = "measured", training: bool = False
) -> Report:
    """Count one call of `model`, which is left as it was found.

    `inputs`: a plain tuple is the argument list, `Call(*args, **kwargs)` adds keywords, and
    anything else is the only argument. `mode="measured"` runs the model for real;
    `mode="capacity"` does no arithmetic and lets every filter keep all that the model allows.
    Counting is in eval mode without gradients; `training=True` counts forward plus backward.
    """
    with counting(model, mode, training) as counter:
        counter.add(as_call(inputs))
        return Report(counter.report())


def analyze_dataset(
    model: nn.Module,
    samples: Iterable[Any],
    *,
    num_inputs: int | None = 100,
    mode: str = "measured",
    training: bool = False,
) -> DatasetReport:
    """Count the first `num_inputs` of `samples`, or all of them for None, one at a time.

    Each sample is what `analyze` takes as `inputs`, so a detectron2 test loader will do.
    """
    if num_inputs is not None and (not hasattr(num_inputs, "__index__") or num_inputs < 1):
        raise InputError(f"num_inputs is {num_inputs!r}. Use 1 or more, or None for every sample.")
    require_stream(samples, "samples")
    expected = min(filter(None, (num_inputs, _length(samples))), default=None)
    with counting(model, mode, training) as counter, progress("Counting", expected) as advance:
        for sample in islice(samples, num_inputs):
            counter.add(as_call(sample))
            advance(1)
        data = counter.report()
    if not data.num_samples:
        raise InputError("The dataset is empty. Pass at least one sample.")
    return DatasetReport(data)


def require_stream(items: Any, name: str) -> None:
    iterable = isinstance(items, Iterable) or hasattr(items, "__getitem__")
    if not iterable or isinstance(items, str | bytes | Mapping):
        raise InputError(
            f"`{name}` must be a list, data loader or generator of the model's inputs, "
            f"not {type(items).__name__}. Put a single one in a list."
        )


def _length(samples: Any) -> int:
    try:
        return operator.length_hint(samples)
    except NotImplementedError:
        return 0
