"""Counting one model over the planned data: sharded, interruptible, with unreadable images."""

import argparse
import gc
import io
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple, TextIO

import torch

from d2flops.analysis.progress import progress
from d2flops.analysis.sample_counter import SampleCounter, counting
from d2flops.analysis.totals import Totals
from d2flops.cli.failures import naming
from d2flops.cli.forks import forked, processes_for
from d2flops.cli.team import Team
from d2flops.errors import Error, InputError
from d2flops.results.cost_data import ReportData
from d2flops.runtime.call import Call
from d2flops.runtime.interrupts import uninterrupted
from d2flops.sources.data.pictures import Dataset, Picture, UnreadableImage
from d2flops.sources.models.subject import Subject
from d2flops.sources.samples import sample_for
from d2flops.sources.seeding import seed_everything


class _Job(NamedTuple):
    name: str
    make: Callable[[], Call]
    times: int = 1


class _Share(NamedTuple):
    """What one process did."""

    totals: Totals
    branches: list[str]
    skipped: int
    interrupted: bool
    failed: bool


def skip_or_raise(error: UnreadableImage, arguments: argparse.Namespace) -> None:
    if not arguments.skip_unreadable:
        raise InputError(f"{error} --skip-unreadable leaves such images out.") from error


def loader_samples(dataset: Dataset, subject: Subject, limit: int | None) -> Iterator[Call]:
    assert dataset.loader is not None
    seed_everything(subject.seed)
    return (Call(batch) for batch in islice(dataset.loader, limit))


@contextmanager
def _at_capacity(subject: Subject) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the little arithmetic that is left would only keep others spinning
    gc.freeze()  # or each collection would walk all of torch
    try:
        with subject.at_capacity():
            yield
    finally:
        gc.unfreeze()
        torch.set_num_threads(threads)


@dataclass
class Count:
    subject: Subject
    dataset: Dataset
    mode: str
    limit: int | None
    arguments: argparse.Namespace
    team: Team
    messages: TextIO
    label: str = "Counting"

    def __post_init__(self) -> None:
        self._skipped = self._unreadable_headers = 0

    def _job(self, index: int, picture: Picture, times: int = 1) -> _Job:
        with_pixels, training = self.mode == "measured", self.arguments.training
        make = partial(
            sample_for, self.subject, picture, index, with_pixels=with_pixels, training=training
        )
        return _Job(picture.name, make, times)

    def _one_job_for_each_size(self, pictures: list[Picture]) -> list[_Job]:
        groups: dict[Hashable, list[Picture]] = {}
        for picture in pictures:
            try:
                groups.setdefault(self.subject.cost_key(picture.size()), []).append(picture)
            except UnreadableImage as error:
                skip_or_raise(error, self.arguments)
                self._unreadable_headers += 1
        # Similar sizes pad alike, and so follow one another while the recorder remembers them.
        return [self._job(0, group[0], len(group)) for _, group in sorted(groups.items())]

    def _jobs(self) -> Iterable[_Job]:
        """A list, unless the samples come from a loader."""
        if self.dataset.loader is not None:
            calls = enumerate(loader_samples(self.dataset, self.subject, self.limit))
            return (_Job(f"sample {index}", partial(lambda c: c, call)) for index, call in calls)
        pictures = self.dataset.pictures[: self.limit]
        if self.mode == "capacity" and not self.arguments.training:
            return self._one_job_for_each_size(pictures)
        return [self._job(index, picture) for index, picture in enumerate(pictures)]

    def run(self, may_fail: bool = False) -> ReportData | None:
        """The report over every process's share. With `may_fail`, a failure gives None."""
        try:
            jobs = self._jobs()
        except Error:
            if may_fail:
                return None
            raise
        with ExitStack() as stack:
            team = self.team
            if self.mode == "capacity":
                if isinstance(jobs, list) and team.size == 1 and self.subject.device == "cpu":
                    team = stack.enter_context(forked(processes_for(len(jobs))))
                stack.enter_context(_at_capacity(self.subject))  # a fork resets the thread count
            training = self.arguments.training
            counter = stack.enter_context(counting(self.subject.model, self.mode, training))
            own = self._count_share(counter, self._share(jobs, team), team, may_fail)
            with suppress(KeyboardInterrupt), uninterrupted():  # our own work is done
                shares = team.gather(own)
            totals = Totals()
            for share in shares:
                totals.merge(share.totals)
            data = counter.report(totals)
        data.unknown_branches = sorted({line for share in shares for line in share.branches})
        data.skipped_images = sum(share.skipped for share in shares)
        data.partial = any(share.interrupted for share in shares)
        return None if any(share.failed for share in shares) else data

    def _share(self, jobs: Iterable[_Job], team: Team) -> Iterable[_Job]:
        if not isinstance(jobs, list):
            return islice(jobs, team.rank, None, team.size)
        if self.mode == "measured":
            return jobs[team.rank :: team.size]
        start, stop = (len(jobs) * rank // team.size for rank in (team.rank, team.rank + 1))
        return jobs[start:stop]  # neighbours stay together

    def _count_share(
        self, counter: SampleCounter, jobs: Iterable[_Job], team: Team, may_fail: bool
    ) -> _Share:
        interrupted = failed = False
        try:
            self._work(counter, jobs, team)
        except KeyboardInterrupt:
            interrupted = True
            team.call_off()
        except Error:
            if not may_fail:
                raise
            failed = True
        skipped = self._skipped + self._unreadable_headers * (team.rank == 0)
        return _Share(counter.totals(), counter.unknown_branches, skipped, interrupted, failed)

    def _work(self, counter: SampleCounter, jobs: Iterable[_Job], team: Team) -> None:
        expected = sum(job.times for job in jobs) if isinstance(jobs, list) else None
        label = self.label + f" (1 of {team.size} shares)" * (team.size > 1)
        with progress(label, expected, io.StringIO() if team.rank else self.messages) as advance:
            for job in takewhile(lambda _: not team.is_called_off(), jobs):
                try:
                    with naming(partial(str, job.name)):
                        counter.add(job.make(), job.times)
                except UnreadableImage as error:
                    skip_or_raise(error, self.arguments)
                    self._skipped += 1
                advance(job.times)
