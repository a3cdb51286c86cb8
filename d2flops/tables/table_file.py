"""Reading a table's description, a YAML file or a mapping, into its rows and its layout."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from d2flops import setting_types as types
from d2flops.errors import InputError
from d2flops.planning.failures import naming_row
from d2flops.render.tables.trade_offs import axes_of
from d2flops.results.table_data import TableLayout
from d2flops.settings import REPLACED_BY_A_LOADER, Model, PathName, Settings, declared
from d2flops.tables.comparison import is_report, refuse_changes
from d2flops.tables.row_processes import code_of
from d2flops.tables.rows import TableRow
from d2flops.tables.table_keys import ROW_KEYS, SETTINGS, TOP_KEYS, read_keys
from d2flops.tables.table_layout import check_row, is_quoted, layout_of
from d2flops.tables.table_yaml import read_spelled


@dataclass(frozen=True)
class TableFile:
    """A table's rows and layout, before anything is built."""

    #: What an error calls the table.
    name: str
    #: What the paths in the rows are relative to.
    folder: Path
    #: The layout has the quoted rows, and these are the others.
    rows: list[TableRow]
    layout: TableLayout


def read_table_file(source: PathName | Mapping[str, Any], asked: Mapping[str, Any]) -> TableFile:
    """Read and check the description. The `asked` settings take the place of those at its top."""
    name, folder, content = _content(source)
    with naming_row(name):
        top = read_keys(content, TOP_KEYS)
        overrides = (top.get("overrides") or {}) | dict(asked.get("overrides") or {})
        top |= asked if folder.samefile(".") else {k: _absolute(k, v) for k, v in asked.items()}
        top["overrides"] = overrides
        Settings.for_command("table", top)  # so that a mistake at the top is not blamed on a row
    entries, names = [], []
    for number, entry in enumerate(top["rows"], 1):
        label = entry.get("label") if isinstance(entry, Mapping) else None
        names.append(f"{name}, row {number}" + (f" ({label})" if isinstance(label, str) else ""))
        with naming_row(names[-1]):
            entries.append(_with_models_own(read_keys(entry, ROW_KEYS), top))
    with naming_row(name):
        layout = layout_of(top, entries)
    top |= {column.needs: True for column, _ in layout.counted_columns().values()}
    rows = []
    for entry, row_name in zip(entries, names, strict=True):
        with naming_row(row_name):
            check_row(entry, top, layout)
            if not is_quoted(entry, top):
                rows.append(_row(entry, top, row_name))
    if layout.accuracy or layout.cost:  # the user expects a figure
        with naming_row(name):
            axes_of(layout)
    if all(is_report(row.model.source) for row in rows):
        refuse_changes(list(asked), "a saved report" if rows else "quoted figures")
    return TableFile(name, folder, rows, layout)


def _content(source: Any) -> tuple[str, Path, Mapping[str, Any]]:
    """The table's name, its folder and its keys."""
    if isinstance(source, Mapping):
        name, folder, content = "The table", Path(), source
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        name, folder, content = str(path), path.parent, read_spelled(path)
    else:
        raise InputError('A table takes a YAML file, or a mapping such as {"rows": [...]}.')
    if not isinstance(content, Mapping) or "rows" not in content:
        is_saved = isinstance(content, Mapping) and "schema" in content
        fix = "Open a saved one with `d2flops analyze`." if is_saved else "List its models there."
        raise InputError(f"{name} has no `rows`, so it describes no table. {fix}")
    return name, folder, content


def _absolute(name: str, value: Any) -> Any:
    """Make a setting's path absolute, since the rows are counted in the table's own folder."""
    kind = SETTINGS[name].type
    if kind is types.CODES and isinstance(value, list | tuple):
        return [_absolute(name, code) for code in value]
    if not isinstance(value, str | os.PathLike):
        return value
    if kind in (types.CODE, types.CODES):
        is_path = ".py" in (Path(value).suffix, Path(str(value).rpartition(":")[0]).suffix)
    elif kind is types.DATASET:  # it may be a registered name
        is_path = os.path.exists(value) or bool(os.path.dirname(value) or Path(value).suffix)
    else:
        is_path = kind.check is types.PATH.check
    return os.path.abspath(os.path.expanduser(value)) if is_path else value


def _model_of(entry: Mapping[str, Any], top: Mapping[str, Any]) -> Any:
    """The row's own model, or else the one at the table's top."""
    return top.get("model") if entry.get("model") is None else entry["model"]


def _with_models_own(entry: dict[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """If the row's model is a `Model`, spell out its label and settings as the row's keys."""
    model = _model_of(entry, top)
    if not isinstance(model, Model):
        return entry
    own = {name: getattr(model, name) for name in ("label", *model.given)} | entry
    if model.overrides:
        own["overrides"] = {**model.overrides, **(entry.get("overrides") or {})}
    return own | {"model": model.source}


def _row(entry: dict[str, Any], top: dict[str, Any], name: str) -> TableRow:
    source, label = _model_of(entry, top), entry.get("label")
    if source is None:
        raise InputError(
            "It has no `model` and no `values`. Name a model or a saved report, or quote "
            "published figures, as in `values: {AP: 42.0, macs: 86 G}`."
        )
    if is_report(source):
        refuse_changes([key for key in entry if key in SETTINGS])
        return TableRow(Model(source, label=label), Settings(), name)
    replaced = REPLACED_BY_A_LOADER if entry.get("loader") else ()
    own = {key: value for key, value in top.items() if key not in replaced} | entry
    own["overrides"] = top["overrides"] | (entry.get("overrides") or {})
    if own.get("gpu_time") and not own.get("gpu"):
        raise InputError("A column needs a GPU, and none is named. Add `gpu=`, such as rtx4090.")
    keywords = {key: own[key] for key in declared(Model) if own.get(key) is not None}
    model = Model(source, label=label, **keywords)
    if code_of(model) is None:
        own.setdefault("workers", 1)  # as in `count`, the caller's process is not forked unasked
    settings = Settings.for_command("table", own)
    return TableRow(model, settings, name, shares_its_setup="setup" not in entry)
