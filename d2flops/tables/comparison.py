"""Getting a report for each of several models, some of which may be saved reports already.

Reading a saved report needs no torch, so the counting code is imported only when it is used.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from d2flops.errors import InputError, converted
from d2flops.files import read_json
from d2flops.parallel.distributed import World
from d2flops.reports import CostReport
from d2flops.results.cost_data import ReportData
from d2flops.results.method import SavedMethod
from d2flops.results.saved import comparison_from_dict, is_saved_report
from d2flops.results.table_data import ComparisonData
from d2flops.settings import Model, Settings, as_model


def require_several(models: Sequence[Any]) -> None:
    """Refuse to compare a single model. One saved report will do, as it may be a comparison."""
    if len(models) < 2 and not (models and is_saved_report(as_model(models[0]).source)):
        raise InputError("A comparison needs two or more models or reports.")


def comparison_of(
    given: Sequence[Any], settings: Settings, world: World | None = None
) -> ComparisonData:
    """Read or count each model. Ctrl-C raises `Interrupted` with the comparison so far."""
    finished = [_finished(model) for model in given]
    to_count = [as_model(model) for model, found in zip(given, finished, strict=True) if not found]
    if not to_count:
        refuse_changes(settings.given)
        if len(finished) == 1 and finished[0]:
            return finished[0]
    for model, found in zip(given, finished, strict=True):
        if found:
            require_reports(found, as_model(model).name)
    if not to_count:
        return _in_order(finished, [])
    from d2flops.passes.cost_report import cost_reports
    from d2flops.planning.plan import planned

    planning = planned(to_count, settings, world, is_comparison=len(given) > 1)
    return converted(lambda counted: _in_order(finished, counted), cost_reports, planning)


def _in_order(finished: list[ComparisonData | None], counted: list[ReportData]) -> ComparisonData:
    """Put the counted reports in their places among the finished ones, for as long as they last."""
    reports = []
    for found in finished:
        if not (found or counted):
            break
        reports += found.reports if found else [counted.pop(0)]
    return ComparisonData(reports)


def _finished(model: Any) -> ComparisonData | None:
    """The reports that a saved file or a report object holds. None for a model to be counted."""
    return read_saved(as_model(model)) if is_report(as_model(model).source) else None


def is_report(source: object) -> bool:
    """Whether a model's source is a report, or a saved one's path, and so is not counted."""
    return isinstance(source, CostReport) or is_saved_report(source)


def read_saved(model: Model) -> ComparisonData:
    """Read the report, or saved comparison, that is a model's source, under the model's label."""
    refuse_changes(model.given)
    source: object = model.source
    if isinstance(source, CostReport):
        saved = comparison_from_dict(source.to_dict(), "The report")
    else:
        saved = comparison_from_dict(read_json(Path(model.name).expanduser()), model.name)
    for data in saved.reports:
        assert isinstance(data.method, SavedMethod)
        method = data.method.saved
        if isinstance(source, str):
            method.setdefault("model", source)
        if model.label:
            name = method.get("source", method.get("model", "a module"))
            method |= {"model": model.label, "source": name}
    return saved


def require_reports(saved: ComparisonData, name: str) -> list[ReportData]:
    if not saved.reports:
        raise InputError(f"{name} has quoted rows alone, and no report. Name a model instead.")
    return saved.reports


def refuse_changes(settings: Sequence[str], what: str = "a saved report") -> None:
    """Refuse any of these settings, which were given although nothing is counted."""
    if settings:
        raise InputError(f"`{settings[0]}=` cannot change {what}. Name the model instead.")
