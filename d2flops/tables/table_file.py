"""Reading the file of `d2flops table`. docs/tables.md describes its keys. No torch here."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from d2flops.errors import InputError, UnknownNameError, suggestion
from d2flops.planning.rows import MOST_ROWS, TableRow, naming_row
from d2flops.planning.saved import is_saved_report, refuse_changes, refuse_counting_settings
from d2flops.results.columns import columns_by_table_name
from d2flops.results.table_data import LATEX_LABEL, TableLayout, Value, column_named
from d2flops.settings import Model, Settings, shape_from_text
from d2flops.tables.typed_yaml import Spelled, read_yaml_as_typed, with_values

_SETTINGS = [field.name for field in fields(Settings)]
_OF_THE_MODEL = "model set setup stubs weights pretrained trust_checkpoint mapper loader".split()
# At the top of the file, these hold for each row that does not have its own.
_SHARED = [*_OF_THE_MODEL, *_SETTINGS]
_ROW_KEYS = ["label", "values", *_SHARED]
_FILE_KEYS = ["rows", "columns", "caption", "latex_label", *_SHARED]
_OTHER_NAMES = {"overrides": "set", "name": "label", "report": "model", "config": "model"}


@dataclass(frozen=True)
class TableFile:
    """Its paths are still relative to its folder."""

    path: Path
    rows: list[TableRow]
    #: With values for each of those rows.
    layout: TableLayout


def read_table_file(path: Path, asked: Mapping[str, Any]) -> TableFile:
    """`asked` are settings that take the place of those at the file's top."""
    content = read_yaml_as_typed(path)
    if not isinstance(content, dict) or "rows" not in content:
        is_saved = isinstance(content, dict) and "schema" in content
        fix = "Open a saved one with `d2flops analyze`." if is_saved else "List its models there."
        raise InputError(f"{path} has no `rows`, so it is no table's file. {fix}")
    with naming_row(str(path)):
        top: dict[str, Any] = {"workers": None} | _converted(content, _FILE_KEYS) | _absolute(asked)
        Settings.among(top)
    entries, values, places = [], [], []
    for number, entry in enumerate(top["rows"], 1):
        label = entry.get("label") if isinstance(entry, dict) else None
        places.append(f"{path}, row {number}" + f" ({label})" * isinstance(label, str))
        with naming_row(places[-1]):
            entries.append(_converted(entry, _ROW_KEYS))
            values.append(entries[-1].get("values") or {})
    given = list(dict.fromkeys(name for own in values for name in own))
    columns = _with_measured(top.get("columns") or [*given, "parameters", "macs"], top, given)
    top |= {column_named(name).column.needs: True for name in columns if name not in given}
    rows = []
    for entry, place in zip(entries, places, strict=True):
        with naming_row(place):
            _check_spelling(entry.get("values") or {}, columns)
            rows.append(_row(entry, top, place))
    if all(is_saved_report(row.model.source) for row in rows):
        refuse_counting_settings(Settings.among(asked))
    caption, latex_label = (top.get(key) or "" for key in ("caption", "latex_label"))
    return TableFile(path, rows, TableLayout(columns, values, caption, latex_label=latex_label))


def _absolute(asked: Mapping[str, Any]) -> dict[str, Any]:
    """These paths are relative to the working folder. A dataset's name is no path."""

    def is_a_path(text: str) -> bool:
        return os.path.exists(text) or bool(os.path.dirname(text) or Path(text).suffix)

    paths = {key: os.path.expanduser(asked[key]) for key in ("data", "images") if key in asked}
    return {**asked, **{k: os.path.abspath(text) for k, text in paths.items() if is_a_path(text)}}


def _with_measured(columns: list[str], top: Mapping[str, Any], given: list[str]) -> list[str]:
    """Memory and latency get a column if they are asked for and have none."""
    shown = {column_named(name).column.needs for name in columns if name not in given}
    return columns + [name for name in ("memory", "latency") if top.get(name) and name not in shown]


def _check_spelling(values: Mapping[str, Value], columns: list[str]) -> None:
    """A value need not have a column, but one that just misses its column would leave a gap."""
    for name in values.keys() - set(columns):
        for column in columns:
            if column.casefold() == name.casefold() and column not in columns_by_table_name():
                raise InputError(f"It has the value {name!r}, but the column is {column!r}.")


def _row(entry: dict[str, Any], top: dict[str, Any], place: str) -> TableRow:
    source = entry.get("model") or top.get("model")
    if not source:
        raise InputError("It names no `model`. Give one, or the JSON file of a saved report.")
    if is_saved_report(source):
        refuse_changes([key for key in entry if key not in ("label", "model", "values")])
        return TableRow(Model(source, label=entry.get("label")), Settings(), place)
    replaced_by_a_loader = ("data", "images", "shape") if entry.get("loader") else ()
    own = {key: value for key, value in top.items() if key not in replaced_by_a_loader} | entry
    keywords = {key: own[key] for key in _OF_THE_MODEL[2:] if own.get(key) is not None}
    overrides = (top.get("set") or {}) | (entry.get("set") or {})
    model = Model(source, label=entry.get("label"), overrides=overrides, **keywords)
    return TableRow(model, Settings.among(own), place, shares_its_setup="setup" not in entry)


def _converted(entry: Any, known: list[str]) -> dict[str, Any]:
    """Each key's value in the form that the library takes. A key may be empty."""
    if not isinstance(entry, dict):
        raise InputError("A row is a mapping, such as {label: Ours, model: ours.yaml}.")
    converted = {}
    for key, value in entry.items():
        if key not in known:
            raise UnknownNameError(f"There is no key {key!r} here.{_hint(str(key), value, known)}")
        read = _READERS.get(key, lambda _, value: with_values(value))
        converted[key] = None if value is None and key != "rows" else read(key, value)
    return converted


def _hint(key: str, value: Any, known: list[str]) -> str:
    if _OTHER_NAMES.get(key) in known:
        return f" Use `{_OTHER_NAMES[key]}`."
    if value is None:
        return " Put a text that has a comma in quotes, and a space after each colon."
    fallback = " A value of your own goes under `values`." if "values" in known else ""
    near = suggestion(key.lower(), known, cutoff=0.75)  # or AP would be taken for `shape`
    return near or fallback or f" The keys are: {', '.join(known)}."


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"`{key}` takes one text. Put it in quotes if it has brackets or a colon.")
    return str(value)


def _texts(key: str, value: Any) -> list[str]:
    return [_text(key, item) for item in (value if isinstance(value, list) else [value])]


def _latex_label(key: str, value: Any) -> str:
    if not LATEX_LABEL.fullmatch(_text(key, value)):
        raise InputError(f"`{key}` takes letters, digits and any of :._- as in tab:cost.")
    return str(value)


def _columns(key: str, value: Any) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) and item for item in value):
        raise InputError("`columns` takes a list of names, such as [AP, parameters, macs].")
    return list(dict.fromkeys(map(str, value)))


def _rows(key: str, value: Any) -> list[Any]:
    if not isinstance(value, list) or not value:
        raise InputError("`rows` takes a list, with a line such as `- {model: ours.yaml}` each.")
    if len(value) > MOST_ROWS:
        raise InputError(f"It has {len(value):,} rows, and the limit is {MOST_ROWS}. Split it.")
    return value


def _shape(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return with_values(value)
    try:
        return shape_from_text(str(value))
    except InputError as error:
        raise InputError(f"`shape` {error}.") from error


def _mapping(key: str, value: Any, example: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"`{key}` takes a mapping, such as {example}.")
    for name, item in value.items():
        if item is None and (isinstance(name, Spelled) or set(str(name)) & set(":=")):
            raise InputError(
                f"`{key}` has {str(name)!r} with no value. Write {example}: with a space after "
                "the colon, and a point in a number."
            )
    return {str(name): item for name, item in value.items()}


def _overrides(key: str, value: Any) -> dict[str, Any]:
    """A number stays text, and so is read as it is on the command line."""
    return {
        name: str(item) if _is_a_number(item) else with_values(item)
        for name, item in _mapping(key, value, "{MODEL.RESNETS.DEPTH: 101}").items()
    }


def _is_a_number(item: Any) -> bool:
    return isinstance(item, Spelled) and not isinstance(item.value, bool)


def _values(key: str, value: Any) -> dict[str, Value]:
    found: dict[str, Value] = {}
    for name, item in _mapping(key, value, "{AP: 37.9}").items():
        if name in (*columns_by_table_name(), "label"):
            raise InputError(f"d2flops fills the column {name!r}. Give your value another name.")
        if item is not None:
            keeps_its_spelling = _is_a_number(item) and repr(item.value) == item
            found[name] = item.value if keeps_its_spelling else _text(name, item)
    return found


_READERS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys("label model weights mapper loader data images device caption".split(), _text),
    **dict.fromkeys(("setup", "stubs", "prompt"), _texts),
    "latex_label": _latex_label,
    "columns": _columns,
    "rows": _rows,
    "shape": _shape,
    "set": _overrides,
    "values": _values,
    "num_inputs": lambda _, value: None if str(value).lower() == "all" else with_values(value),
    "parts": lambda key, value: {
        name: _texts(key, modules)
        for name, modules in _mapping(key, value, "{neck: [fpn]}").items()
    },
}
