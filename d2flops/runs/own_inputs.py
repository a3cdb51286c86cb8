"""`analyze` and `analyze_dataset`: counting a model that the user built, on their own inputs."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from torch import nn

from d2flops.analysis.totals import Totals
from d2flops.errors import InputError
from d2flops.families.base import BuildOptions
from d2flops.families.registry import adopt
from d2flops.reports import DatasetReport, Report
from d2flops.results.cost_data import ReportData
from d2flops.runs.borrowing import counter_for
from d2flops.runs.caveats import annotate
from d2flops.runs.chosen_parts import choose_parts
from d2flops.runs.progress import progress
from d2flops.runs.settings import Mode, Parts, check_mode, check_num_inputs
from d2flops.runtime.call import as_call, require_module


def analyze(
    model: nn.Module,
    inputs: Any,
    *,
    mode: Mode = "measured",
    training: bool = False,
    parts: Parts | None = None,
) -> Report:
    """Count one call of `model`, which is left as it was found.

    `inputs`: a plain tuple is the argument list, `Call(*args, **kwargs)` adds keywords, and
    anything else is the only argument. `mode="measured"` runs the model for real;
    `mode="capacity"` does no arithmetic and lets every filter keep all that the model allows.
    Counting is in eval mode without gradients; `training=True` counts forward plus backward.
    `parts` puts modules in a part, as in {"neck": ["fusion"]}.
    """
    return Report(count_inputs(model, [inputs], mode, training, parts))


def analyze_dataset(
    model: nn.Module,
    samples: Iterable[Any],
    *,
    num_inputs: int | None = 100,
    mode: Mode = "measured",
    training: bool = False,
    parts: Parts | None = None,
) -> DatasetReport:
    """Count the first `num_inputs` of `samples`, or all of them for None, one at a time.

    Each sample is what `analyze` takes as `inputs`, so a detectron2 test loader will do.
    """
    check_num_inputs(num_inputs)
    require_stream(samples, "samples")
    expected = min(filter(None, (num_inputs, _length(samples))), default=None)
    with progress("Counting", expected) as advance:
        data = count_inputs(model, _first(samples, num_inputs, advance), mode, training, parts)
    if not data.num_samples:
        raise InputError("The dataset is empty. Pass at least one sample.")
    return DatasetReport(data)


def _first(samples: Any, limit: int | None, advance: Callable[[int], None]) -> Iterator[Any]:
    """A generator, so that a loader starts, and draws its seed, only once the model is borrowed."""
    for sample in islice(samples, limit):
        yield sample
        advance(1)


def count_inputs(
    model: nn.Module, samples: Iterable[Any], mode: Mode, training: bool, parts: Parts | None = None
) -> ReportData:
    check_mode(mode)
    require_module(model)
    subject, totals = adopt(model, BuildOptions(training=training, has_own_inputs=True)), Totals()
    choose_parts([subject], parts)
    with counter_for(subject, mode, training) as counter:
        for sample in samples:
            totals.add(counter.one_sample(counter.record(subject.own_call(as_call(sample)))))
        data = counter.report(totals)
    annotate(data, subject)
    return data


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
