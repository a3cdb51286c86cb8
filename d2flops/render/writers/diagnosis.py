"""A diagnosis of unused parameters as text: the verdict, each finding, and the method."""

from rich.console import RenderableType
from rich.padding import Padding

from d2flops.render.diagnosis import advice_text, cause_text
from d2flops.render.method import method_text
from d2flops.render.notes import note_text
from d2flops.render.words import listed, plural
from d2flops.render.writers.text import draw, labelled_grid, styled
from d2flops.results.diagnosis_data import Cause, DiagnosisData, Finding

_MOST_MODULES = 8
_HEALTHY = "got a gradient on every batch here"


def diagnosis_text(data: DiagnosisData, width: int | None = None) -> str:
    """`width` is that of the terminal, if the text goes to one."""
    batches = plural(data.num_batches, "batch", "es")
    if failing := data.breaks_ddp:
        verdict = f"DDP will fail on {plural(len(failing), 'parameter')}, as seen over {batches}."
    else:
        verdict = f"DDP is safe: it gets every gradient that it waits for, over {batches}."
    parts: list[RenderableType] = [styled(verdict, "bold red" if failing else "bold green")]
    if any(finding.cause is Cause.FAILED_STEP for finding in data.findings):
        parts.append(styled("A batch with no ground truth stops training.", "bold yellow"))
    reasons = data.reasons
    named = [(f"index {i}", f"{n} ({reasons.get(n, _HEALTHY)})") for i, n in data.indices.items()]
    if named:
        parts += ["", labelled_grid(named)]
    for finding in data.findings:
        parts += ["", *_finding(finding)]
    if method := [(key.capitalize(), text) for key, text in method_text(data.method).items()]:
        parts += ["", labelled_grid(method)]
    return draw(parts + [styled(note_text(note)) for note in data.notes], width)


def _finding(finding: Finding) -> list[RenderableType]:
    where = listed(finding.modules, _MOST_MODULES)
    size = plural(len(finding.parameters), "parameter")
    if finding.cause is Cause.FROZEN:
        return [styled(f"frozen ({size}): {where}", "dim")]
    effect = f"{size}, breaks DDP" if finding.breaks_ddp else size
    heading = f"{finding.reason or 'ready twice'} ({effect}): {where}"
    if finding.cause is Cause.FAILED_STEP:
        heading = "fails on a batch with no ground truth"
    lines = [f"Why: {cause_text(finding)}.", f"Fix: {advice_text(finding)}"]
    return [
        styled(heading, "bold red" if finding.breaks_ddp else "bold yellow"),
        *(Padding(styled(line), (0, 0, 0, 2)) for line in lines),
    ]
