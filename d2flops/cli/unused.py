"""`d2flops unused`."""

import argparse
from collections.abc import Iterator
from typing import Any, TextIO

from d2flops.analysis.progress import progress
from d2flops.analysis.unused.diagnose import ddp_order, diagnose
from d2flops.cli.counting import loader_samples, skip_or_raise
from d2flops.cli.failures import naming
from d2flops.cli.plan import Plan, make_plan, method_of, target_notes
from d2flops.errors import InputError
from d2flops.results.diagnosis_data import DiagnosisData, names_at
from d2flops.runtime.call import Call
from d2flops.runtime.gradients import losses_in
from d2flops.runtime.objects import tensors_in
from d2flops.sources.data.pictures import UnreadableImage
from d2flops.sources.samples import sample_for


class _Batches:
    """The planned images one by one, then one of them again with no ground truth."""

    def __init__(self, plan: Plan, arguments: argparse.Namespace, messages: TextIO) -> None:
        self._plan, self._arguments, self._messages = plan, arguments, messages
        self.names: list[str] = []
        self.notes: list[str] = []

    def __iter__(self) -> Iterator[Call]:
        (subject,), dataset = self._plan.subjects, self._plan.dataset
        if dataset.loader is not None:
            for index, call in enumerate(
                loader_samples(dataset, subject, self._arguments.num_inputs or 100)
            ):
                self.names.append(f"batch {index}")
                yield call
            self.notes.append(
                "No batch without ground truth was tried: the config has its own loader."
            )
            return
        pictures, readable = dataset.pictures[: self._arguments.num_inputs], []
        with progress("Diagnosing", len(pictures), self._messages) as advance:
            for index, picture in enumerate(pictures):
                try:
                    call = sample_for(subject, picture, index, with_pixels=True, training=True)
                except UnreadableImage as error:
                    skip_or_raise(error, self._arguments)
                    continue
                readable.append(picture)
                self.names.append(picture.name)
                yield subject.trainable_batch(call)
                advance(1)
            if not readable:
                raise InputError(f"All the images in {dataset.description} are unreadable.")
            if skipped := len(pictures) - len(readable):
                self.notes.append(f"Skipped {skipped} unreadable image{'s' * (skipped > 1)}.")
            if subject.takes_targets:
                self.notes.append(
                    f"Also tried a batch with no ground truth: batch {len(self.names)}."
                )
                self.names.append(f"{readable[0].name} with no ground truth")
                bare = sample_for(
                    subject, readable[0], 0, with_pixels=True, training=True, things=[]
                )
                yield subject.trainable_batch(bare)


def diagnose_model(arguments: argparse.Namespace, messages: TextIO) -> DiagnosisData:
    plan = make_plan(arguments, arguments.models, local_rank=0)
    (subject,) = plan.subjects
    indices = names_at(ddp_order(subject.model), [i for group in arguments.indices for i in group])
    batches = _Batches(plan, arguments, messages)
    notes: dict[str, None] = {}

    def loss_or_every_output(output: Any) -> Any:
        if subject.takes_targets or losses_in(output):
            return output
        notes["The model returns no loss, so the mean square of its outputs stood in for one."] = (
            None
        )
        return [
            t.square().mean() for t in tensors_in(output) if t.is_floating_point() and t.numel()
        ]

    with naming(lambda: batches.names[-1] if batches.names else "the first batch"):
        data = diagnose(subject.model, batches, loss_or_every_output)
    data.indices, data.method = indices, method_of(subject, plan, arguments)
    named = sorted(
        {b for f in data.findings if len(f.batches) < data.num_batches for b in f.batches}
    )
    data.notes = [*batches.notes, *(f"Batch {b} is {batches.names[b]}." for b in named[:20])]
    data.notes += [*notes, *subject.notes, *target_notes(subject, plan.dataset)]
    return data
