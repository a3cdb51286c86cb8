"""A diagnosis of unused parameters as text: the verdict, each finding, and the method."""

from rich.console import RenderableType
from rich.padding import Padding

from d2flops.render import diagnosis as words
from d2flops.render.notes import note_text
from d2flops.render.writers.text import draw, labelled_grid, styled
from d2flops.results.diagnosis_data import Cause, DiagnosisData, Finding


def diagnosis_text(data: DiagnosisData, width: int | None = None) -> str:
    """`width` is that of the terminal, if the text goes to one."""
    colour = "bold red" if data.breaks_ddp else "bold green"
    parts: list[RenderableType] = [styled(words.verdict(data), colour)]
    parts += [styled(warning, "bold yellow") for warning in words.warnings(data)]
    if data.indices:
        parts += ["", labelled_grid(words.indices(data))]
    for finding in data.findings:
        parts += ["", *_finding(finding)]
    if method := words.method(data):
        parts += ["", labelled_grid(method)]
    return draw(parts + [styled(note_text(note)) for note in data.notes], width)


def _finding(finding: Finding) -> list[RenderableType]:
    if finding.cause is Cause.FROZEN:
        return [styled(words.heading(finding), "dim")]
    lines = [f"Why: {words.cause_text(finding)}.", f"Fix: {words.advice_text(finding)}"]
    return [
        styled(words.heading(finding), "bold red" if finding.breaks_ddp else "bold yellow"),
        *(Padding(styled(line), (0, 0, 0, 2)) for line in lines),
    ]
