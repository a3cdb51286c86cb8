"""Saved JSON reports, which may stand wherever a model is named."""

from pathlib import Path
from typing import NamedTuple

from d2flops.errors import InputError
from d2flops.files import read_json
from d2flops.results.cost_data import ReportData
from d2flops.results.method import SavedMethod
from d2flops.results.saved import comparison_from_dict
from d2flops.results.table_data import TableLayout
from d2flops.settings import Model, Settings


class Reports(NamedTuple):
    """One or more, counted or read."""

    reports: list[ReportData]
    #: Ctrl-C ended the run. The last report may then be partial, and later models have none.
    interrupted: bool = False
    #: Makes them a paper's table.
    layout: TableLayout | None = None


def is_saved_report(name: object) -> bool:
    return isinstance(name, str) and name.lower().endswith(".json")


def saved_reports(model: Model) -> Reports:
    """One report, or all those of a saved comparison."""
    refuse_changes(
        model.changes() + [name for name in ("mapper", "loader") if getattr(model, name)]
    )
    reports, layout = comparison_from_dict(read_json(Path(model.name).expanduser()), model.name)
    for data in reports:
        assert isinstance(data.method, SavedMethod)
        method = data.method.saved
        name = method.setdefault("model", model.name)
        if model.label:
            method |= {"model": model.label, "source": method.get("source", name)}
    return Reports(reports, layout=layout)


def refuse_counting_settings(settings: Settings) -> None:
    """For a run that has only finished reports, which no setting can change."""
    names = "data shape mode training parts prompt batch_size precision memory latency".split()
    refuse_changes([name for name in names if getattr(settings, name) != getattr(Settings, name)])


def refuse_changes(settings: list[str]) -> None:
    if settings:
        raise InputError(f"`{settings[0]}=` cannot change a saved report. Name the model instead.")
