"""The training batches that a diagnosis runs, made from the planned data."""

from collections.abc import Iterator
from typing import TextIO

from d2flops.data.pictures import UnreadableImage
from d2flops.errors import InputError
from d2flops.runs.plan import Plan
from d2flops.runs.progress import progress
from d2flops.runs.samples import loader_samples, raise_unless_skipped, sample_for
from d2flops.runtime.call import Call

_MOST_FROM_A_LOADER = 100  # a training loader never ends


class Batches:
    """The planned images one by one, then one of them again with no ground truth."""

    def __init__(self, plan: Plan, terminal: TextIO | None) -> None:
        self._plan, self._terminal = plan, terminal
        #: What to call each batch given so far.
        self.names: list[str] = []
        self.notes: list[str] = []

    def __iter__(self) -> Iterator[Call]:
        return self._from_pictures() if self._plan.dataset.loader is None else self._from_loader()

    def _from_loader(self) -> Iterator[Call]:
        limit = self._plan.settings.num_inputs or _MOST_FROM_A_LOADER
        for index, call in enumerate(loader_samples(self._plan, limit)):
            self.names.append(f"batch {index}")
            yield call
        self.notes.append("No batch without ground truth was tried: the config has its own loader.")

    def _from_pictures(self) -> Iterator[Call]:
        plan, subject = self._plan, self._plan.subject
        pictures, readable = plan.dataset.pictures[: plan.settings.num_inputs], []
        with progress("Diagnosing", len(pictures), self._terminal) as advance:
            for index, picture in enumerate(pictures):
                try:
                    call = sample_for(plan, picture, index)
                except UnreadableImage as error:
                    raise_unless_skipped(error, plan)
                    continue
                readable.append(picture)
                self.names.append(picture.name)
                yield subject.trainable_batch(call)
                advance(1)
        if not readable:
            raise InputError(f"All the images in {plan.dataset.description} are unreadable.")
        if skipped := len(pictures) - len(readable):
            self.notes.append(f"Skipped {skipped} unreadable image{'s' * (skipped > 1)}.")
        if subject.takes_targets:
            self.notes.append(f"Also tried a batch with no ground truth: batch {len(self.names)}.")
            self.names.append(f"{readable[0].name} with no ground truth")
            yield subject.trainable_batch(sample_for(plan, readable[0], 0, things=[]))
