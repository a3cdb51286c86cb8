"""Dividing the planned data into jobs, and counting one job."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cache, partial

from d2flops.data.dataset import Size, UnreadableImage
from d2flops.passes.cost.figures import Samples
from d2flops.passes.cost.sample_counter import SampleCounter
from d2flops.planning.failures import naming
from d2flops.planning.plan import Plan
from d2flops.planning.samples import (
    batch_for,
    batches_of,
    loader_samples,
    raise_unless_skipped,
    sample_for,
)
from d2flops.recording.events import Event
from d2flops.results.notes import WholeBatches
from d2flops.torch_utils.call import Call, batch_size_of


@dataclass
class Group:
    """Pictures that cost the same, but for the entries that each has of its own."""

    #: In the dataset.
    positions: list[int] = field(default_factory=list)
    own_events: list[tuple[Event, ...]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.positions)


@dataclass
class Batch:
    """Pictures that make one sample."""

    positions: range

    def __len__(self) -> int:
        return 1


#: A group of pictures, a batch of them, or a loader's batch with its number.
Job = Group | Batch | tuple[int, Call]


@dataclass
class Done:
    """The result of one job."""

    samples: list[Samples] = field(default_factory=list)
    #: How many of its images were unreadable.
    skipped: int = 0

    def __len__(self) -> int:
        return self.skipped + sum(map(len, self.samples))


def jobs_of(plan: Plan) -> Iterable[Job]:
    """A list, unless the samples come from a loader."""
    limit = plan.settings.num_inputs
    if plan.dataset.loader is not None:
        return enumerate(map(partial(_noting_its_size, plan), loader_samples(plan, limit)))
    if plan.settings.batch_size > 1:
        return list(map(Batch, batches_of(plan)))
    positions = range(len(plan.dataset.images))[:limit]
    if plan.mode == "measured" or plan.settings.training:  # pixels or objects tell images apart
        return [Group([position], [()]) for position in positions]
    return _groups_of_equal_cost(plan, positions)


def _noting_its_size(plan: Plan, call: Call) -> Call:
    """A figure for 16 images must not pass for one image's."""
    if (batch_size_of(call) or 1) > 1 and WholeBatches() not in plan.dataset.notes:
        plan.dataset.notes.append(WholeBatches())
    return call


def _groups_of_equal_cost(plan: Plan, positions: Iterable[int]) -> list[Job]:
    @cache
    def classified(size: Size) -> tuple[Hashable, tuple[Event, ...]]:
        if plan.settings.shape is not None:
            return None, ()
        # A job's equal inputs are then counted once. A cost key says nothing of memory.
        if plan.mapper is not None or plan.purpose == "memory":
            return size, ()
        return plan.subject.cost_key(size), plan.subject.size_events(size)

    groups: dict[Hashable, Group] = {}
    unreadable: list[Job] = []
    with naming(lambda: image.name, we_made_it=plan.mapper is None):
        for position in positions:
            image = plan.dataset.images[position]
            try:
                key, own_events = classified(image.size())
            except UnreadableImage as error:
                raise_unless_skipped(error, plan)
                unreadable.append(Group([position], [()]))  # for one process to count as skipped
                continue
            group = groups.setdefault(key, Group())
            group.positions.append(position)
            group.own_events.append(own_events)
    return [*groups.values(), *unreadable]


def count_job(plan: Plan, counter: SampleCounter, job: Job) -> Done:
    if isinstance(job, tuple):
        number, call = job
        with naming(lambda: f"sample {number}", we_made_it=False):
            return Done([counter.one_sample(counter.record(call))])
    if isinstance(job, Batch):
        return _count_batch(plan, counter, job.positions)
    done = Done()
    with naming(lambda: image.name, we_made_it=plan.mapper is None):
        for position in job.positions:
            image = plan.dataset.images[position]
            try:
                recording = counter.record(sample_for(plan, image, position))
            except UnreadableImage as error:
                raise_unless_skipped(error, plan)
                done.skipped += 1
                continue
            if not done and plan.mapper is None:  # no one vouches for what a mapper does
                if whole_group := counter.like_samples(recording, job.own_events):
                    return Done([whole_group])
            # The first run cannot stand for the others, as when the model draws random numbers.
            done.samples.append(counter.one_sample(recording))
    return done


def _count_batch(plan: Plan, counter: SampleCounter, positions: range) -> Done:
    first = plan.dataset.images[positions[0]]
    with naming(lambda: f"the batch of {first.name}", we_made_it=plan.mapper is None):
        call, skipped = batch_for(plan, positions)
        return Done([] if call is None else [counter.one_sample(counter.record(call))], skipped)
