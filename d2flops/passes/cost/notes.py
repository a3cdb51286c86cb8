"""Working out which notes qualify a count. `render/notes.py` has their sentences."""

from collections.abc import Iterator

import torch

from d2flops.families.plain.subject import PlainSubject
from d2flops.families.registry import library_versions
from d2flops.families.subject import Subject
from d2flops.guard.train_mode import notes_on_skipped_methods
from d2flops.planning.plan import Plan
from d2flops.planning.subjects import is_stock
from d2flops.results import notes
from d2flops.results.cost_data import ReportData
from d2flops.results.method import PromptSource
from d2flops.version import __version__

# A model may pad its input to a multiple of one of these.
_STRIDES = (1, 2, 4, 8, 16, 32, 64, 128)


def versions_of(subject: Subject) -> dict[str, str]:
    """The versions of d2flops, of torch, and of the libraries that the model is made of."""
    own = {"d2flops": __version__, "torch": str(torch.__version__)}
    return own | library_versions(subject.model)


def figure_notes(data: ReportData, subject: Subject) -> Iterator[notes.Note]:
    """The notes that follow from a count's figures and from the model's weights."""
    if data.mode == "capacity" and data.training and data.boxes:
        yield notes.FullForeground()
    if data.training and (modules := _without_gradients(data)):
        yield notes.ForwardOnly(modules)
    if data.changed_state and not data.training:
        yield notes.StateRestored(data.changed_state)
    depends_on_values = data.boxes or data.total["value_dependent_macs"].max
    if data.mode == "measured" and depends_on_values and not subject.weights.trained:
        yield notes.RandomHeads(may_be_trained=subject.weights.from_user_code)
    yield from notes_on_skipped_methods(subject.model, data.training)
    yield from notes.as_notes(subject.notes_on(data))


def _without_gradients(data: ReportData) -> list[str]:
    """The outermost trainable modules that did work in the forward pass only."""
    idle = {
        name: None
        for name, row in data.modules.items()
        if name
        and row.trainable_parameters == row.parameters > 0
        and row["forward_macs"].max
        and not row["backward_macs"].max
    }
    return [name for name in idle if name.rpartition(".")[0] not in idle]


def shape_notes(data: ReportData, plan: Plan) -> list[notes.Note]:
    """A note if the model or its mapper resized the shape that the user fixed. Padding is usual."""
    if (shape := plan.settings.shape) is None or not plan.uses_images:
        return []
    padded = {"x".join(str(side + -side % stride) for side in shape) for stride in _STRIDES}
    resized = [size for size in data.input_sizes if size not in padded]
    if data.sequence and len(resized) < len(data.input_sizes):
        return []  # a tracker crops its template from one frame
    return [notes.ShapeChanged(shape, size, plan.mapper is not None) for size in resized[:1]]


def subject_notes(plan: Plan) -> Iterator[notes.Note]:
    """The notes on how the model was built and prompted."""
    yield from notes.as_notes(plan.subject.notes)
    match plan.prompt:
        case ((text,), PromptSource.USER) if "," in text:
            yield notes.CommaInPrompt()
        case ((text,), PromptSource.DEFAULT):
            yield notes.DefaultPrompt(text)


def input_notes(plan: Plan) -> Iterator[notes.Note]:
    """The notes on all that was guessed or made up to build and feed the model."""
    subject, images = plan.subject, plan.dataset.images
    yield from subject_notes(plan)
    yield from notes.as_notes([*subject.weights.notes, *plan.dataset.notes])
    if not plan.has_own_pipeline and plan.settings.shape is None:
        yield from notes.as_notes(subject.resizing_notes())
    is_guessed = not (plan.has_own_pipeline or plan.model.inputs)
    if is_guessed and isinstance(subject, PlainSubject) and (names := subject.left_out_arguments()):
        yield notes.LeftOutArguments(names)
    if plan.mapper is not None and not any(image.path or image.draw for image in images):
        yield notes.BlankImages()
    if plan.model.setup and is_stock(plan.model) and not subject.capacity_is_a_bound:
        yield notes.ChangedZooModel()
    if plan.settings.training and subject.takes_targets and any(i.objects is None for i in images):
        yield notes.MadeUpGroundTruth()
