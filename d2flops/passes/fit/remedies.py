"""Counting the changes that people make when a batch does not fit, each by itself."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from d2flops.errors import Error
from d2flops.passes.fit.search import extrapolated
from d2flops.passes.fit.steps import ImageSteps, Steps, planned_for_fit
from d2flops.results.fit_data import Origin, Remedy

# A smaller image has sides that are multiples of this, and at least this share of what they were.
_STRIDE, _LEAST_SCALE = 32, 0.5
_MOST_SHAPES_COUNTED = 3


def remedies_for(steps: Steps, size: int, largest: int | None, gpu_memory: int) -> list[Remedy]:
    """Those changes to a batch of `size` that the model can take, and that save memory."""
    before, remedies = steps.need(size), []
    if before.split["weights"] > gpu_memory:  # none of them makes the weights smaller
        return []
    for attempt in _attempts(steps, size, largest, gpu_memory):
        with suppress(Error):  # a ViT takes only one size, for example
            if (remedy := attempt()).need.peak < before.peak:
                remedies.append(remedy)
    return remedies


def _attempts(
    steps: Steps, size: int, largest: int | None, gpu_memory: int
) -> Iterator[Callable[[], Remedy]]:
    setup = steps.setup(size)
    if setup.precision == "fp32":
        yield partial(_half_precision, steps, size)
    if largest:
        yield partial(_smaller_batch, steps, size, largest)
    can_resize = setup.size and setup.size_origin not in (Origin.MAPPER, Origin.LOADER)
    if can_resize and steps.need(size).fixed < gpu_memory:
        yield partial(_smaller_image, steps, size, gpu_memory)
    if isinstance(steps.plan.model.source, str):  # the caller's own module cannot be built again
        yield from (partial(_rebuilt, steps, size, overrides) for overrides in steps.recipe.savings)


def _half_precision(steps: Steps, size: int) -> Remedy:
    halved = steps.changed(settings=replace(steps.plan.settings, precision="fp16"))
    return Remedy(halved.need(size), precision="fp16")


def _smaller_batch(steps: Steps, size: int, largest: int) -> Remedy:
    """The largest batch that fits and divides the whole one, which accumulation then makes up."""
    smaller = next(divisor for divisor in range(largest, 0, -1) if size % divisor == 0)
    return Remedy(steps.need(smaller), batch_size=smaller, accumulation=size // smaller)


def _smaller_image(steps: Steps, size: int, gpu_memory: int) -> Remedy:
    """Count the area that should just fit, going by the last two counts, until one does."""
    whole = steps.setup(size).size
    assert whole is not None
    remedy = Remedy(steps.need(size), shape=whole)
    needs = {0: remedy.need.fixed, math.prod(whole): remedy.need.total}
    for _ in range(_MOST_SHAPES_COUNTED):
        area = extrapolated(dict(list(needs.items())[-2:]), gpu_memory)
        height, width = (
            _scaled(side, math.sqrt(max(area, 0) / math.prod(whole))) for side in whole
        )
        if remedy.need.total <= gpu_memory or height * width in needs:
            break
        resized = ImageSteps(steps.plan.with_settings(shape=(height, width)))
        remedy = Remedy(resized.need(size), shape=(height, width))
        needs[height * width] = remedy.need.total
    return remedy


def _scaled(side: int, scale: float) -> int:
    return _STRIDE * max(int(side * scale / _STRIDE), math.ceil(side * _LEAST_SCALE / _STRIDE))


def _rebuilt(steps: Steps, size: int, overrides: Mapping[str, Any]) -> Remedy:
    model = replace(steps.plan.model, overrides={**steps.plan.model.overrides, **overrides})
    with planned_for_fit(model, steps.asked) as plan:
        return Remedy(steps.changed(subject=plan.subject).need(size), overrides=overrides)
