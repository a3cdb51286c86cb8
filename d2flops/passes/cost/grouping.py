"""Grouping the samples that must cost the same at capacity, so that one run counts them all."""

import math
from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from d2flops.data.dataset import Size, UnreadableImage
from d2flops.planning.plan import Plan
from d2flops.planning.samples import Sample, raise_unless_skipped, samples_of
from d2flops.recording.events import Event


class Group(NamedTuple):
    """Samples whose runs should give the same events, apart from each one's `own_events`."""

    samples: list[Sample]
    own_events: list[tuple[Event, ...]]


def groups_of(plan: Plan) -> Iterable[Group]:
    """The plan's samples in groups. They are a list, unless a loader makes them one by one."""
    settings, samples = plan.settings, samples_of(plan)
    alone = (Group([sample], [()]) for sample in samples)
    if not isinstance(samples, list):
        return alone
    if plan.mode == "measured" or settings.training or settings.batch_size > 1 or settings.sequence:
        return list(alone)  # their pixels, objects, padding or order tell them apart

    @cache
    def key_and_events(size: Size) -> tuple[Hashable, tuple[Event, ...]]:
        if settings.shape is not None:
            return None, ()
        # The family's cost key says nothing of a mapper's resizing, nor of memory.
        if plan.mapper is not None or plan.purpose == "memory":
            return size, ()
        return plan.subject.cost_key(size), plan.subject.size_events(size)

    groups: dict[Hashable, Group] = {}
    unreadable = []
    with plan.explaining(lambda: sample.name(plan)):
        for sample in samples:
            try:
                key, own_events = key_and_events(plan.dataset.images[sample.number].size())
            except UnreadableImage as error:
                raise_unless_skipped(error, plan)
                unreadable.append(Group([sample], [()]))  # for one process to count as skipped
                continue
            group = groups.setdefault(key, Group([], []))
            group.samples.append(sample)
            group.own_events.append(own_events)
    return [*groups.values(), *unreadable]


def smallest_and_largest(plan: Plan, groups: list[Group]) -> set[int]:
    """The numbers of the samples that stand for the fewest and the most pixels, once resized."""
    is_resized = plan.mapper is None and plan.settings.shape is None
    resized, areas = cache(plan.subject.input_size), {}
    for first, *_ in (group.samples for group in groups):
        with suppress(UnreadableImage), plan.explaining(partial(first.name, plan)):
            sizes = [plan.dataset.images[position].size() for position in first.positions]
            sizes = list(map(resized, sizes)) if is_resized else sizes
            areas[first.number] = max(map(math.prod, sizes)), sizes
    in_order = sorted(areas, key=areas.__getitem__)
    return {*in_order[:1], *in_order[-1:]}
