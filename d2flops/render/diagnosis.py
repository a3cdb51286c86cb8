"""The sentences that give the cause of each finding about unused parameters, and the fix."""

from d2flops.results.diagnosis_data import Cause, Cut, CutKind, Finding

_MOST_BATCHES = 20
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


def cause_text(finding: Finding) -> str:
    """Why the parameters do not train, without a full stop."""
    numbers = [str(number) for number in finding.batches[:_MOST_BATCHES]]
    if len(finding.batches) > _MOST_BATCHES:
        numbers.append("...")
    batches = f"{'batches' if len(numbers) > 1 else 'batch'} {', '.join(numbers)}"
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
