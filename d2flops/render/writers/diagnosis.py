"""A diagnosis of unused parameters, as text."""

from rich.console import RenderableType
from rich.padding import Padding

from d2flops.render.document import listed
from d2flops.render.writers.text import draw, fact_grid, styled
from d2flops.results.diagnosis_data import DiagnosisData, Finding, Reason

_MOST_MODULES = 8


def _parameters(count: int) -> str:
    return f"{count:,} parameter{'s' * (count != 1)}"


def _finding(finding: Finding) -> list[RenderableType]:
    where = listed(finding.modules, _MOST_MODULES)
    size = _parameters(len(finding.parameters))
    if finding.reason is Reason.FROZEN:
        return [styled(f"frozen ({size}): {where}", "dim")]
    heading = (
        f"{finding.reason or 'ready twice'} ({size}{', breaks DDP' * finding.breaks_ddp}): {where}"
    )
    if not finding.parameters:
        heading = "fails on a batch with no ground truth"
    lines = [f"Why: {finding.cause}.", f"Fix: {finding.advice}"]
    return [
        styled(heading, "bold red" if finding.breaks_ddp else "bold yellow"),
        *(Padding(styled(line), (0, 0, 0, 2)) for line in lines),
    ]


def diagnosis_text(data: DiagnosisData, columns: int | None = None) -> str:
    batches = f"{data.num_batches:,} batch{'es' * (data.num_batches != 1)}"
    if failing := data.breaks_ddp:
        verdict = styled(
            f"DDP will fail on {_parameters(len(failing))}, as seen over {batches}.", "bold red"
        )
    else:
        verdict = styled(
            f"DDP is safe: it gets every gradient that it waits for, over {batches}.", "bold green"
        )
    parts: list[RenderableType] = [verdict]
    if not all(finding.parameters for finding in data.findings):
        parts.append(styled("A batch with no ground truth stops training.", "bold yellow"))
    if data.indices:
        reasons = data.reasons
        named = [
            (
                f"index {index}",
                f"{name} ({reasons.get(name, 'got a gradient on every batch here')})",
            )
            for index, name in data.indices.items()
        ]
        parts += ["", fact_grid(named)]
    for finding in data.findings:
        parts += ["", *_finding(finding)]
    if data.method:
        parts += ["", fact_grid([(key.capitalize(), text) for key, text in data.method.items()])]
    return draw(parts + [styled(note) for note in data.notes], columns)
