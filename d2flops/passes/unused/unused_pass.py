"""`UnusedPass`: a training step on each sample, to learn which parameters the gradients reach."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

from d2flops.data.dataset import UnreadableImage
from d2flops.errors import InputError, ModelError, StubError
from d2flops.guard.gradients import losses_in
from d2flops.guard.model_guard import ModelGuard
from d2flops.passes.pipeline import Pass
from d2flops.passes.unused.findings import History, ddp_order, findings
from d2flops.passes.unused.probe import Outcome, Probe
from d2flops.planning.failures import explain
from d2flops.planning.plan import Plan
from d2flops.planning.samples import Sample, inputs_for, samples_of
from d2flops.render.diagnosis import cause_text
from d2flops.results import notes
from d2flops.results.diagnosis_data import Cause, DiagnosisData, Failure, Finding
from d2flops.torch_utils.objects import tensors_in
from d2flops.torch_utils.source_lines import failing_line

_MOST_NAMED_BATCHES = 20


class _Emptied(NamedTuple):
    """The last job: the first readable one of these samples again, without its ground truth."""

    samples: list[Sample]


class _Step(NamedTuple):
    """What became of one job. It neither ran nor failed if its images were unreadable."""

    number: int
    name: str
    is_emptied: bool
    skipped_images: int
    has_run: bool = False
    #: The model raised on a sample with no objects. The verdict on the other samples still holds.
    failure: Failure | None = None
    lacked_a_loss: bool = False


class _Totals(NamedTuple):
    """One rank's steps, and each trainable parameter's history over them."""

    steps: list[_Step]
    histories: defaultdict[str, History]


class UnusedPass(Pass[DiagnosisData]):
    """Diagnoses the plan's model. `loss` turns its output into a loss, if it is none."""

    title = "Diagnosing"

    def __init__(self, plan: Plan, loss: Callable[[Any], Any] | None) -> None:
        super().__init__(plan)
        self.totals, self._lacked_a_loss = _Totals([], defaultdict(History)), False
        self._loss = loss if loss or plan.has_own_inputs else self._own_or_made_up_loss
        self._takes_targets = plan.subject.takes_targets or plan.mapper is not None

    def _own_or_made_up_loss(self, output: Any) -> Any:
        if self.plan.subject.takes_targets or losses_in(output):
            return output
        self._lacked_a_loss = True
        tensors = (t for t in tensors_in(output) if t.is_floating_point() and t.numel())
        return [tensor.square().mean() for tensor in tensors]

    def jobs(self) -> Iterable[Sample | _Emptied]:
        samples = samples_of(self.plan)
        if isinstance(samples, list) and samples and self._takes_targets:
            return [*samples, _Emptied(samples)]
        return samples

    def start(self, guards: list[ModelGuard], stack: ExitStack) -> None:
        self._probe = Probe(guards[0], self._loss)

    def run(self, job: Sample | _Emptied) -> tuple[_Step, dict[str, Outcome]]:
        if isinstance(job, Sample):
            return self._step(job, is_emptied=False)
        for sample in job.samples:
            step, outcomes = self._step(sample._replace(number=len(job.samples)), is_emptied=True)
            if step.has_run or step.failure:
                break
        return step._replace(skipped_images=0), outcomes

    def _step(self, sample: Sample, is_emptied: bool) -> tuple[_Step, dict[str, Outcome]]:
        plan, images = self.plan, [self.plan.dataset.images[n] for n in sample.positions]
        name = sample.name(plan) if images else f"batch {sample.number}"
        has_no_objects = images and all(image.objects and not image.objects() for image in images)
        is_empty = is_emptied or bool(self._takes_targets and has_no_objects)
        step = _Step(sample.number, name, is_emptied, skipped_images=0)
        try:
            with plan.explaining(lambda: name):
                call, skipped = inputs_for(plan, sample, is_empty, may_mirror=True)
                outcomes = self._probe.step(call, f"batch {sample.number}") if call else {}
        except (InputError, StubError) as error:
            if not is_empty or isinstance(error.__cause__, UnreadableImage):
                raise
            raised = error.__cause__ or error
            line = failing_line(raised) if error.__cause__ else None
            failure = Failure(name, explain(raised), str(line) if line and line.number else None)
            return step._replace(failure=failure), {}
        step = step._replace(skipped_images=skipped, lacked_a_loss=self._lacked_a_loss)
        return step._replace(has_run=call is not None), outcomes

    def add(self, found: tuple[_Step, dict[str, Outcome]]) -> None:
        step, outcomes = found
        self.totals.steps.append(step)
        for name, outcome in outcomes.items():
            self.totals.histories[name].merge(History.of(step.number, outcome))

    def finish(self, totals: list[_Totals], partial: bool) -> DiagnosisData:
        steps = sorted((step for own in totals for step in own.steps), key=lambda step: step.number)
        ran = [step for step in steps if step.has_run]
        # Every sample without objects will fail as the first did.
        failures = [step.failure for step in steps if step.failure][:1]
        failed = [Finding(Cause.FAILED_STEP, breaks_ddp=False, failure=one) for one in failures]
        if partial and not ran:
            raise KeyboardInterrupt
        if not (partial or any(not step.is_emptied for step in ran)):
            raise self._nothing_ran(steps, failed)
        histories, model = totals[0].histories, self.plan.subject.runnable
        for other in totals[1:]:
            for name, history in other.histories.items():
                histories[name].merge(history)
        names, order = [name for name, _ in model.named_parameters()], ddp_order(model)
        found = findings(names, histories, [step.number for step in ran], order)
        data = DiagnosisData(len(ran), names, order, found + failed, self.plan.method())
        data.notes += [notes.PartialDiagnosis()] if partial else []
        data.notes += self._notes(steps, ran, found)
        return data

    def _nothing_ran(self, steps: list[_Step], failed: list[Finding]) -> InputError:
        data = self.plan.dataset.description
        if failed:
            return ModelError(f"No batch ran: {cause_text(failed[0])}. Use images with objects.")
        if steps:
            return InputError(f"All the images in {data} are unreadable.")
        return InputError(f"Nothing to run in {data}: it is empty.")

    def _notes(
        self, steps: list[_Step], ran: list[_Step], found: list[Finding]
    ) -> Iterable[notes.Note]:
        if self.plan.has_own_inputs:
            return
        if self.plan.dataset.loader is not None:
            yield notes.EmptyBatchNotTried()
        if skipped := sum(step.skipped_images for step in steps):
            yield notes.SkippedImages(skipped)
        if ran and ran[-1].is_emptied:
            yield notes.EmptyBatchTried(len(ran) - 1)
        on_some = (finding.batches for finding in found if len(finding.batches) < len(ran))
        for number in sorted({n for batches in on_some for n in batches})[:_MOST_NAMED_BATCHES]:
            yield notes.BatchSource(number, ran[number].name, ran[number].is_emptied)
        if any(step.lacked_a_loss for step in ran):
            yield notes.NoLoss()
