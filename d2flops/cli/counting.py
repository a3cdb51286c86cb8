"""Counting one model over the planned data: sharded, interruptible, with unreadable images."""

import argparse
import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple, TextIO

import torch

from d2flops.analysis.counter import counting
from d2flops.analysis.estimate import estimate_mean
from d2flops.analysis.progress import progress
from d2flops.analysis.totals import Totals
from d2flops.cli.failures import naming
from d2flops.cli.plan import Plan, method_of, target_notes
from d2flops.cli.team import Team
from d2flops.errors import Error, InputError
from d2flops.results.data import ReportData
from d2flops.runtime.call import Call
from d2flops.runtime.guard import uninterrupted
from d2flops.sources.data.pictures import Dataset, Picture, UnreadableImage
from d2flops.sources.models.subject import Subject
from d2flops.sources.samples import sample_for
from d2flops.sources.seeding import seed_everything

RANDOM_HEADS = (
    "The heads have random weights, so the boxes that they pass on, and the cost of those, are "
    "not a trained model's. Load a trained checkpoint, or use --mode capacity."
)
_NO_GPU = " Capacity mode (--mode capacity) needs no GPU."


class _Job(NamedTuple):
    name: str
    make: Callable[[], Call]
    times: int = 1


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
        self._skipped = 0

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
                self._skipped += self.team.rank == 0
        # Similar sizes pad alike, and so follow one another while the recorder remembers them.
        return [self._job(0, group[0], len(group)) for _, group in sorted(groups.items())]

    def _jobs(self) -> tuple[Iterator[_Job], int | None]:
        """This process's share, and how many samples that is."""
        share = slice(self.team.rank, None, self.team.size)
        if self.dataset.loader is not None:
            calls = enumerate(loader_samples(self.dataset, self.subject, self.limit))
            lazy = (_Job(f"sample {index}", partial(lambda c: c, call)) for index, call in calls)
            return islice(lazy, share.start, None, share.step), None
        pictures = self.dataset.pictures[: self.limit]
        if self.mode == "capacity" and not self.arguments.training:
            jobs = self._one_job_for_each_size(pictures)[share]
        else:
            jobs = [self._job(index, picture) for index, picture in enumerate(pictures)][share]
        return iter(jobs), sum(job.times for job in jobs)

    def run(self, may_fail: bool = False) -> ReportData | None:
        """Every process gets the merged report. With `may_fail`, a failure gives None."""
        at_capacity = _at_capacity(self.subject) if self.mode == "capacity" else nullcontext()
        with (
            at_capacity,
            counting(self.subject.model, self.mode, self.arguments.training) as counter,
        ):
            interrupted = failed = False
            try:
                self._work(counter.add)
            except KeyboardInterrupt:
                interrupted = True
                self.team.call_off()
            except Error:
                if not may_fail:
                    raise
                failed = True
            own = counter.report()
            with uninterrupted():
                shares = self.team.gather(
                    (counter.totals(), own.unknown_branches, self._skipped, interrupted, failed)
                )
            totals = Totals()
            for share in shares:
                totals.merge(share[0])
            data = counter.report(totals)
        _, branches, skipped, interruptions, failures = zip(*shares, strict=True)
        data.unknown_branches = sorted({line for lines in branches for line in lines})
        data.skipped_images, data.partial = sum(skipped), any(interruptions)
        return None if any(failures) else data

    def _work(self, add: Callable[[Call, int], None]) -> None:
        jobs, expected = self._jobs()
        with (
            progress(self.label, expected, self.messages)
            if self.team.rank == 0
            else nullcontext(int) as advance
        ):
            for job in jobs:
                if self.team.is_called_off():
                    return
                try:
                    with naming(partial(str, job.name), _NO_GPU):
                        add(job.make(), job.times)
                except UnreadableImage as error:
                    skip_or_raise(error, self.arguments)
                    self._skipped += 1
                advance(job.times)


def count_subject(
    subject: Subject, plan: Plan, arguments: argparse.Namespace, team: Team, messages: TextIO
) -> ReportData:
    count = Count(subject, plan.dataset, plan.mode, arguments.num_inputs, arguments, team, messages)
    data = count.run()
    assert data is not None
    if not data.num_samples:
        if data.partial:
            raise KeyboardInterrupt
        cause = (
            f"all {data.skipped_images} images are unreadable"
            if data.skipped_images
            else "it is empty"
        )
        raise InputError(f"Nothing to count in {plan.dataset.description}: {cause}.")
    data.method = {**method_of(subject, plan, arguments), "mode": f"{plan.mode}, {plan.reason}"}
    data.notes += subject.notes + target_notes(subject, plan.dataset) * arguments.training
    depends_on_values = data.boxes or data.total["value_dependent_macs"].max
    if plan.mode == "measured" and depends_on_values and not subject.weights.trained:
        data.notes.append(RANDOM_HEADS)
    is_a_sample = data.num_samples + data.skipped_images < len(plan.dataset.pictures)
    if plan.mode == "measured" and is_a_sample:
        if not (arguments.training or arguments.no_estimate or data.partial):
            _add_estimate(data, count)
    return data


def _fixed_macs(data: ReportData) -> float:
    return data.total["macs"].mean - data.total["value_dependent_macs"].mean


def _add_estimate(data: ReportData, count: Count) -> None:
    by_size = replace(count, mode="capacity", label="Estimating")
    check = by_size.run(may_fail=True)
    # The estimate rests on both modes agreeing about the fixed part.
    agrees = check and (data.skipped_images or abs(_fixed_macs(check) - _fixed_macs(data)) < 1)
    everything = (
        replace(by_size, limit=None).run(may_fail=True)
        if check and agrees and not check.partial
        else None
    )
    if everything is None or everything.partial:
        data.notes.append(
            "There is no estimate for the whole dataset: its sizes could not all be counted."
        )
    else:
        data.estimate = estimate_mean(data, everything)
