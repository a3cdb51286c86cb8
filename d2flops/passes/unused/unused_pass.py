"""Running a diagnosis on training batches that are made from the planned data."""

from dataclasses import dataclass, field
from typing import TextIO

from d2flops.data.dataset import ImageInfo, UnreadableImage
from d2flops.errors import InputError, ModelError, StubError
from d2flops.passes.progress import progress
from d2flops.passes.unused.examiner import Examiner
from d2flops.planning.failures import explain, naming
from d2flops.planning.plan import Plan
from d2flops.planning.samples import loader_samples, raise_unless_skipped, sample_for
from d2flops.render.diagnosis import cause_text
from d2flops.results.diagnosis_data import Cause, Failure, Finding
from d2flops.results.notes import EmptyBatchNotTried, EmptyBatchTried, Note, SkippedImages
from d2flops.torch_utils.source_lines import failing_line

_MOST_FROM_A_LOADER = 100  # a training loader never ends


@dataclass
class Batches:
    """Runs the planned images one by one, then one of them again with no ground truth."""

    plan: Plan
    examiner: Examiner
    #: What to call each batch that has run.
    names: list[tuple[str, bool]] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    #: Steps with no ground truth that raised. The verdict on the others still holds.
    failures: list[Finding] = field(default_factory=list)

    def run(self, terminal: TextIO | None) -> None:
        if self.plan.dataset.loader is None:
            self._run_pictures(terminal)
        else:
            self._run_loader()

    def _run_loader(self) -> None:
        limit = self.plan.settings.num_inputs or _MOST_FROM_A_LOADER
        with naming(lambda: f"batch {len(self.names)}", we_made_it=False):
            for call in loader_samples(self.plan, limit):
                self.examiner.step(call)
                self.names.append((f"batch {len(self.names)}", False))
        if not self.names:
            raise InputError(f"Nothing to run in {self.plan.dataset.description}: it is empty.")
        self.notes.append(EmptyBatchNotTried())

    def _run_pictures(self, terminal: TextIO | None) -> None:
        plan = self.plan
        images = plan.dataset.images[: plan.settings.num_inputs]
        takes_targets = plan.subject.takes_targets or plan.mapper is not None
        readable: list[ImageInfo] = []
        with progress("Diagnosing", len(images), terminal) as advance:
            for index, image in enumerate(images):
                is_empty = takes_targets and image.objects is not None and not image.objects()
                try:
                    self._step(image, index, image.name, is_empty)
                    readable.append(image)
                except UnreadableImage as error:
                    raise_unless_skipped(error, plan)
                advance(1)
        if not readable:
            raise InputError(f"All the images in {plan.dataset.description} are unreadable.")
        if not self.names:
            raise ModelError(
                f"No batch ran: {cause_text(self.failures[0])}. Use images with objects."
            )
        if skipped := len(images) - len(readable):
            self.notes.append(SkippedImages(skipped))
        if takes_targets:
            number = len(self.names)
            self._step(readable[0], 0, f"{readable[0].name} with no ground truth", is_empty=True)
            if len(self.names) > number:
                self.notes.append(EmptyBatchTried(number))

    def _step(self, image: ImageInfo, index: int, name: str, is_empty: bool) -> None:
        plan = self.plan
        try:
            with naming(lambda: name, we_made_it=plan.mapper is None):
                self.examiner.step(sample_for(plan, image, index, is_empty, may_pair=True))
        except UnreadableImage:
            raise
        except (InputError, StubError) as error:
            if not is_empty:
                raise
            self._add_failure(error, image)
        else:
            self.names.append((image.name, name != image.name))

    def _add_failure(self, error: Exception, image: ImageInfo) -> None:
        """Only the first, since every empty image will fail as it does."""
        if self.failures:
            return
        raised = error.__cause__ or error
        line = failing_line(raised) if error.__cause__ else None
        source = str(line) if line and line.number else None
        failure = Failure(image.name, explain(raised), source)
        self.failures.append(Finding(Cause.FAILED_STEP, breaks_ddp=False, failure=failure))
