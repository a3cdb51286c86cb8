"""Dividing the planned data into jobs, and counting one job."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cache

from d2flops.analysis.figures import Figures
from d2flops.analysis.sample_counter import SampleCounter
from d2flops.data.pictures import UnreadableImage
from d2flops.runs.failures import naming
from d2flops.runs.plan import Plan
from d2flops.runs.samples import loader_samples, raise_unless_skipped, sample_for
from d2flops.runtime.call import Call

#: The positions in the dataset of pictures that cost the same, or a numbered batch of a loader.
Job = list[int] | tuple[int, Call]


@dataclass
class Done:
    """The result of one job."""

    #: Each with the number of samples that it stands for.
    figures: list[tuple[Figures, int]] = field(default_factory=list)
    #: How many of its images were unreadable.
    skipped: int = 0

    @property
    def size(self) -> int:
        """How many samples the job had."""
        return self.skipped + sum(times for _, times in self.figures)


def jobs_of(plan: Plan) -> Iterable[Job]:
    """A list, unless the samples come from a loader."""
    limit = plan.settings.num_inputs
    if plan.dataset.loader is not None:
        return enumerate(loader_samples(plan, limit))
    positions = range(len(plan.dataset.pictures))[:limit]
    if plan.mode == "measured" or plan.settings.training:  # pixels or objects tell images apart
        return [[position] for position in positions]
    return _groups_of_equal_cost(plan, positions)


def _groups_of_equal_cost(plan: Plan, positions: Iterable[int]) -> list[Job]:
    key_of = cache(plan.subject.cost_key)
    groups: dict[Hashable, list[int]] = {}
    unreadable: list[Job] = []
    for position in positions:
        picture = plan.dataset.pictures[position]
        try:
            with naming(picture.name.__str__):
                size = picture.size()
                key = None if plan.settings.shape else key_of(size)
            groups.setdefault(key, []).append(position)
        except UnreadableImage as error:
            raise_unless_skipped(error, plan)
            unreadable.append([position])  # it is skipped in its turn, by one process
    return [*groups.values(), *unreadable]


def count_job(plan: Plan, counter: SampleCounter, job: Job) -> Done:
    if isinstance(job, tuple):
        number, call = job
        with naming(lambda: f"sample {number}"):
            return Done([(counter.count(call).figures, 1)])
    done = Done()
    for position in job:
        picture = plan.dataset.pictures[position]
        try:
            with naming(picture.name.__str__):
                counted = counter.count(sample_for(plan, picture, position))
        except UnreadableImage as error:
            raise_unless_skipped(error, plan)
            done.skipped += 1
            continue
        # A model that draws random numbers may cost more or less each time, so all its images run.
        if counted.is_repeatable and not done.size:
            return Done([(counted.figures, len(job))])
        done.figures.append((counted.figures, 1))
    return done
