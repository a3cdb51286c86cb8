"""The notes that qualify a result. Every way of counting gives the same ones."""

import torch

from d2flops.families.registry import library_versions
from d2flops.families.subject import Subject
from d2flops.guard.train_mode import notes_on_skipped_methods
from d2flops.planning.plan import Plan
from d2flops.planning.subjects import is_stock
from d2flops.render.notes import note_text
from d2flops.results.cost_data import ReportData
from d2flops.results.notes import as_notes
from d2flops.results.resource_data import UNREAL_LATENCY
from d2flops.torch_utils.call import first_float_weight
from d2flops.version import __version__

_STRIDES = (1, 2, 4, 8, 16, 32, 64, 128)

RANDOM_HEADS = (
    "The heads have random weights, so the boxes that they pass on, and the cost of those, are "
    "not a trained model's. Load a trained checkpoint, or use capacity mode."
)
_UNKNOWN_HEADS = (
    "Part of the cost depends on the weights. If they are random, it is not a trained model's: "
    "load a trained checkpoint, or use capacity mode."
)
_FULL_FOREGROUND = (
    "At capacity a sampler finds all the foreground boxes that it may keep, so any mask or "
    "keypoint head costs more than in most real steps. Measured mode gives the cost of one."
)


def memory_method(precision: str | None) -> str:
    """For a model on the CPU, whose figure will mostly be read as a GPU's."""
    choices = "attention kernels" + " and autocast types" * (precision in ("fp16", "bf16"))
    return f"live tensors alone, with the CPU's {choices}, which a GPU may choose differently"


def annotate(data: ReportData, subject: Subject) -> None:
    """Add the notes that follow from the figures and the weights, and the libraries' versions."""
    if data.mode == "capacity" and data.training and data.boxes:
        data.notes.append(_FULL_FOREGROUND)
    if data.training and (idle := _without_gradients(data)):
        data.notes.append(
            f"{idle[0]}{f' and {len(idle) - 1} more' * (len(idle) > 1)} ran, but the loss that "
            "the model returned does not depend on it, so no backward pass is counted there."
        )
    depends_on_values = data.boxes or data.total["value_dependent_macs"].max
    if data.mode == "measured" and depends_on_values and not subject.weights.trained:
        data.notes.append(_UNKNOWN_HEADS if subject.weights.from_user_code else RANDOM_HEADS)
    if data.memory is not None and first_float_weight(subject.model).is_cpu:
        data.method["memory"] = memory_method(data.precision)
    data.notes += map(note_text, notes_on_skipped_methods(subject.model, data.training))
    data.notes += subject.notes_on(data)
    data.versions = {"d2flops": __version__, "torch": str(torch.__version__)}
    data.versions |= library_versions(subject.model)


def timing_notes(data: ReportData, subject: Subject, has_real_images: bool) -> list[str]:
    """Filters pass on next to nothing, or everything, unless weights and images are both real."""
    weights = subject.weights
    causes = ["the images are made up"] * (not has_real_images)
    if not weights.trained:
        causes.append(f"the weights {'may be' if weights.from_user_code else 'are'} random")
    if not causes or not data.depends_on_values:
        return []
    return [
        f"{UNREAL_LATENCY}: {' and '.join(causes)}, so the work that depends on values, "
        "such as NMS and ROI heads, was not really timed."
    ]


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


def shape_notes(data: ReportData, plan: Plan) -> list[str]:
    """A mapper, or a model of no known family, may resize where `shape` cannot reach."""
    shape, resizer = plan.settings.shape, "model" if plan.mapper is None else "mapper"
    if shape is None:
        return []
    padded = {"x".join(str(side + -side % stride) for side in shape) for stride in _STRIDES}
    for text in data.input_sizes:
        if text not in padded:
            return [f"The {resizer} was given {shape[0]}x{shape[1]}, but made that {text} itself."]
    return []


def input_notes(plan: Plan) -> list[str]:
    """What was guessed or made up to feed the model."""
    subject, images = plan.subject, plan.dataset.images
    notes = list(
        map(note_text, as_notes([*subject.notes, *subject.weights.notes, *plan.dataset.notes]))
    )
    if not plan.has_own_pipeline and plan.settings.shape is None:
        notes += subject.resizing_notes()
    if plan.mapper is not None and not any(image.path or image.draw for image in images):
        notes.append("The data has sizes alone, so the mapper was given blank images.")
    if plan.model.setup and is_stock(plan.model) and not subject.capacity_is_a_bound:
        notes.append("This zoo model holds code from outside its library: see what the setup does.")
    lacks_annotations = any(image.objects is None for image in images)
    if plan.settings.training and subject.takes_targets and lacks_annotations:
        notes.append("The data has no annotations, so the ground truth was made up.")
    return notes
