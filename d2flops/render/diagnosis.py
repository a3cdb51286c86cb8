"""The sentences of a diagnosis of unused parameters: its verdict, and each cause and fix."""

from d2flops.render.method import method_text
from d2flops.render.words import listed, plural
from d2flops.results.diagnosis_data import Cause, Cut, CutKind, DiagnosisData, Finding

_MOST_BATCHES, _MOST_MODULES = 20, 8
_HEALTHY = "got a gradient on every batch here"
_OR_FREEZE = "or freeze it with requires_grad_(False)."
_KEEP_IN_GRAPH = (
    "Keep it in the graph on every batch (run it on the empty input, or add 0 * its parameters' "
    "sum to the loss), or set find_unused_parameters=True in DDP."
)
# The cause, whose fields `cause_text` fills in, and the advice.
_SENTENCES = {
    Cause.FROZEN: ("requires_grad is False", "Nothing, if that is meant."),
    Cause.NEVER_CALLED: ("it was never called", f"Call it, delete it, {_OR_FREEZE}"),
    Cause.IGNORED_BY_ITS_MODULE: (
        "its module ran without using it",
        f"Call it, delete it, {_OR_FREEZE}",
    ),
    Cause.CUT_OFF: ("it ran, but {cut}", f"Connect it to the loss, {_OR_FREEZE}"),
    Cause.SOMETIMES_SKIPPED: ("no gradient on {batches}, where it did not run", _KEEP_IN_GRAPH),
    Cause.SOMETIMES_CUT_OFF: ("no gradient on {batches}: {cut}", _KEEP_IN_GRAPH),
    Cause.READY_TWICE: (
        "it is shared with a reentrant checkpoint, so its gradient arrives twice in a step",
        "Pass use_reentrant=False to checkpoint.",
    ),
    Cause.ZERO_GRADIENT: (
        "its gradient was always all zeros",
        "Harmless to DDP, but it is not learning. Look for a zero loss weight or a dead "
        "activation. Behind a layer that starts at zero, this passes after the first step.",
    ),
    Cause.FAILED_STEP: (
        "the step failed on {failure.image} with no ground truth. {failure.message}",
        "Make it handle an image with no objects, or keep such images out of training. A random "
        "crop can make one too.",
    ),
}


def verdict(data: DiagnosisData) -> str:
    batches = plural(data.num_batches, "batch", "es")
    if failing := data.breaks_ddp:
        return f"DDP will fail on {plural(len(failing), 'parameter')}, as seen over {batches}."
    return f"DDP is safe: it gets every gradient that it waits for, over {batches}."


def warnings(data: DiagnosisData) -> list[str]:
    has_failed = any(finding.cause is Cause.FAILED_STEP for finding in data.findings)
    return ["A batch with no ground truth stops training."] if has_failed else []


def indices(data: DiagnosisData) -> list[tuple[str, str]]:
    """A labelled line for each of DDP's indices that the user asked about."""
    reasons = data.reasons
    return [(f"index {i}", f"{n} ({reasons.get(n, _HEALTHY)})") for i, n in data.indices.items()]


def method(data: DiagnosisData) -> list[tuple[str, str]]:
    return [(key.capitalize(), text) for key, text in method_text(data.method).items()]


def reason_text(finding: Finding) -> str:
    return str(finding.reason or "ready twice")


def heading(finding: Finding) -> str:
    """The reason, how many parameters have it, and where they are."""
    if finding.cause is Cause.FAILED_STEP:
        return "fails on a batch with no ground truth"
    size = plural(len(finding.parameters), "parameter")
    effect = f"{size}, breaks DDP" if finding.breaks_ddp else size
    return f"{reason_text(finding)} ({effect}): {listed(finding.modules, _MOST_MODULES)}"


def cause_text(finding: Finding) -> str:
    """Why the parameters do not train, without a full stop."""
    numbers = list(map(str, finding.batches))
    batches = f"{'batches' if len(numbers) > 1 else 'batch'} {listed(numbers, _MOST_BATCHES)}"
    template, _ = _SENTENCES[finding.cause]
    text = template.format(batches=batches, cut=_cut_text(finding.cut), failure=finding.failure)
    return text.rstrip(".")


def advice_text(finding: Finding) -> str:
    return _SENTENCES[finding.cause][1]


def _cut_text(cut: Cut | None) -> str:
    if cut is None:
        return "its output was dropped before the loss"
    how = {
        CutKind.FUNCTION: f"by `{cut.detail}`",
        CutKind.COMPARISON: "by a comparison",
        CutKind.NO_GRAD: "under `no_grad`" + (f", entered at {cut.detail}," if cut.detail else ""),
        CutKind.CHECKPOINT: "by a reentrant checkpoint that no gradient passes through",
    }[cut.kind]
    if cut.to_python:
        return f"its output reaches no loss; it leaves autograd {how} at {cut.line}"
    return f"it is cut off from the loss {how} at {cut.line}"
