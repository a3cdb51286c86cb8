"""Reading the YAML file of `d2flops table` into rows. docs/tables.md describes its keys.

Its scalars keep their spelling, so that a table shows 41.20 or `no` as it was typed.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from d2flops import setting_types as types
from d2flops.data.parsers import SAFE_LOADER, read_yaml
from d2flops.errors import InputError, UnknownNameError, suggestion
from d2flops.planning.failures import naming_row
from d2flops.results.columns import columns_by_table_name
from d2flops.results.saved import is_saved_report
from d2flops.results.table_data import LATEX_LABEL, TableLayout, Value, column_named
from d2flops.settings import REPLACED_BY_A_LOADER, Model, Settings, declared
from d2flops.tables.comparison import refuse_changes
from d2flops.tables.rows import MOST_ROWS, TableRow

_SETTINGS = declared(Model, Settings, command="table")
_NAME_OF_KEY = {setting.key or name: name for name, setting in _SETTINGS.items()}
_ROW_KEYS = ["label", "values", "model", *_NAME_OF_KEY]
# A model or a setting at the top of the file holds for each row that does not have its own.
_FILE_KEYS = ["rows", "columns", "caption", "latex_label", "model", *_NAME_OF_KEY]
_OTHER_NAMES = {"overrides": "set", "name": "label", "report": "model", "config": "model"}


class _Spelled(str):
    """The text of a scalar that YAML reads as a number or a boolean, which is in `value`."""

    value: Any


class _Loader(SAFE_LOADER):
    """Builds `_Spelled` scalars, and refuses a repeated key, of which PyYAML keeps the last."""

    def construct_spelled(self, node: yaml.ScalarNode) -> _Spelled:
        spelled = _Spelled(node.value)
        spelled.value = SAFE_LOADER.yaml_constructors[node.tag](self, node)
        return spelled

    def construct_document(self, node: yaml.Node) -> Any:
        _refuse_repeated_keys(node)
        return super().construct_document(node)


for _tag in ("int", "float", "bool"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_spelled)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_scalar)


def _refuse_repeated_keys(node: yaml.Node) -> None:
    seen = set()
    for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is repeated", key.start_mark)
            seen.add(key.value)
    for child in node.value if isinstance(node, yaml.CollectionNode) else ():
        _refuse_repeated_keys(child[1] if isinstance(child, tuple) else child)


def _with_values(content: Any) -> Any:
    """A copy of `content` with each `_Spelled` replaced by its value."""
    if isinstance(content, list):
        return list(map(_with_values, content))
    if isinstance(content, dict):
        return {_with_values(key): _with_values(value) for key, value in content.items()}
    return content.value if isinstance(content, _Spelled) else content


@dataclass(frozen=True)
class TableFile:
    """A table file's rows and layout. The paths in them are still relative to its folder."""

    path: Path
    rows: list[TableRow]
    layout: TableLayout


def read_table_file(path: Path, asked: Mapping[str, Any]) -> TableFile:
    """Read and check the file. `asked` are settings that take the place of those at its top."""
    content = read_yaml(path, _Loader)
    if not isinstance(content, dict) or "rows" not in content:
        is_saved = isinstance(content, dict) and "schema" in content
        fix = "Open a saved one with `d2flops analyze`." if is_saved else "List its models there."
        raise InputError(f"{path} has no `rows`, so it is no table's file. {fix}")
    with naming_row(str(path)):
        top = _converted(content, _FILE_KEYS)
        overrides = (top.get("overrides") or {}) | asked.get("overrides", {})
        top |= {name: _absolute(name, value) for name, value in asked.items()}
        top["overrides"] = overrides
        Settings.for_command("table", top)  # so that a mistake at the top is not blamed on a row
    entries, names = [], []
    for number, entry in enumerate(top["rows"], 1):
        label = entry.get("label") if isinstance(entry, dict) else None
        names.append(f"{path}, row {number}" + (f" ({label})" if isinstance(label, str) else ""))
        with naming_row(names[-1]):
            entries.append(_converted(entry, _ROW_KEYS))
    values = [entry.get("values") or {} for entry in entries]
    given = list(dict.fromkeys(name for own in values for name in own))
    asks = top | {"gpu_time": any(entry.get("gpu") for entry in [top, *entries])}
    columns = _with_asked_passes(top.get("columns") or [*given, "parameters", "macs"], asks, given)
    top |= {column_named(name).column.needs: True for name in columns if name not in given}
    rows = []
    for entry, row_name in zip(entries, names, strict=True):
        with naming_row(row_name):
            _check_spelling(entry.get("values") or {}, columns)
            rows.append(_row(entry, top, row_name))
    if all(is_saved_report(row.model.source) for row in rows):
        refuse_changes(list(asked))
    caption, latex_label = (top.get(key) or "" for key in ("caption", "latex_label"))
    return TableFile(path, rows, TableLayout(columns, values, caption, latex_label=latex_label))


def _absolute(name: str, value: Any) -> Any:
    """Make a flag's path absolute, since the rows are counted in the table's own folder."""
    kind = _SETTINGS[name].type
    if kind is types.CODES:
        return [_absolute("mapper", code) for code in value]
    if kind is types.CODE:
        is_path = ".py" in (Path(value).suffix, Path(value.rpartition(":")[0]).suffix)
    elif kind is types.DATASET:  # it may be a registered name
        is_path = os.path.exists(value) or bool(os.path.dirname(value) or Path(value).suffix)
    else:
        is_path = kind.check is types.PATH.check
    return os.path.abspath(os.path.expanduser(value)) if is_path else value


def _with_asked_passes(columns: list[str], top: Mapping[str, Any], given: list[str]) -> list[str]:
    """Add a column for memory, latency or the time on a GPU, if it is asked for and has none."""
    shown = {column_named(name).column.needs for name in columns if name not in given}
    passes = ("memory", "latency", "gpu_time")
    return columns + [name for name in passes if top.get(name) and name not in shown]


def _check_spelling(values: Mapping[str, Value], columns: list[str]) -> None:
    """Refuse a value whose name differs from its column's only in case, and so would not show."""
    for name in values.keys() - set(columns):
        for column in columns:
            if column.casefold() == name.casefold() and column not in columns_by_table_name():
                raise InputError(f"It has the value {name!r}, but the column is {column!r}.")


def _row(entry: dict[str, Any], top: dict[str, Any], name: str) -> TableRow:
    source, label = entry.get("model") or top.get("model"), entry.get("label")
    if not source:
        raise InputError("It names no `model`. Give one, or the JSON file of a saved report.")
    if is_saved_report(source):
        refuse_changes([key for key in entry if key in _SETTINGS])
        return TableRow(Model(source, label=label), Settings(), name)
    replaced = REPLACED_BY_A_LOADER if entry.get("loader") else ()
    own = {key: value for key, value in top.items() if key not in replaced} | entry
    own["overrides"] = top["overrides"] | (entry.get("overrides") or {})
    if own.get("gpu_time") and not own.get("gpu"):
        raise InputError("A column needs a GPU, and none is named. Add `gpu=`, such as rtx4090.")
    keywords = {key: own[key] for key in declared(Model) if own.get(key) is not None}
    model, settings = Model(source, label=label, **keywords), Settings.for_command("table", own)
    return TableRow(model, settings, name, shares_its_setup="setup" not in entry)


def _converted(entry: Any, known: list[str]) -> dict[str, Any]:
    """Convert a row, or the file's top, to what Python would be given. A key may be empty."""
    if not isinstance(entry, dict):
        raise InputError("A row is a mapping, such as {label: Ours, model: ours.yaml}.")
    converted = {}
    for key, value in entry.items():
        if key not in known:
            raise UnknownNameError(f"There is no key {key!r} here.{_hint(str(key), value, known)}")
        name: str = _NAME_OF_KEY.get(key) or key
        read = _READERS[_SETTINGS[name].type.in_yaml if name in _SETTINGS else key]
        converted[name] = None if value is None and key != "rows" else read(key, value)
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


def _like_its_flag(key: str, value: Any) -> Any:
    """YAML's own numbers, booleans and lists as they are, and any other text as the flag's."""
    kind = _SETTINGS[key].type
    # YAML would read the shape 0x64 as a hexadecimal number.
    is_text = type(value) is str or (kind is types.SHAPE and isinstance(value, str))
    try:
        return kind.parse(value) if kind.parse and is_text else _with_values(value)
    except InputError as error:
        raise InputError(f"`{key}` {error}.") from error


def _mapping(key: str, value: Any, example: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"`{key}` takes a mapping, such as {example}.")
    for name, item in value.items():
        if item is None and (isinstance(name, _Spelled) or set(str(name)) & set(":=")):
            raise InputError(
                f"`{key}` has {str(name)!r} with no value. Write {example}: with a space after "
                "the colon, and a point in a number."
            )
    return {str(name): item for name, item in value.items()}


def _overrides(key: str, value: Any) -> dict[str, Any]:
    """Read `set`. A number stays text, so that the family reads it as it would read a flag's."""
    return {
        name: str(item) if _is_a_number(item) else _with_values(item)
        for name, item in _mapping(key, value, "{MODEL.RESNETS.DEPTH: 101}").items()
    }


def _is_a_number(item: Any) -> bool:
    return isinstance(item, _Spelled) and not isinstance(item.value, bool)


def _values(key: str, value: Any) -> dict[str, Value]:
    found: dict[str, Value] = {}
    for name, item in _mapping(key, value, "{AP: 37.9}").items():
        if name in (*columns_by_table_name(), "label"):
            raise InputError(f"d2flops fills the column {name!r}. Give your value another name.")
        if item is not None:
            keeps_its_spelling = _is_a_number(item) and repr(item.value) == item
            found[name] = item.value if keeps_its_spelling else _text(name, item)
    return found


# By a setting's `in_yaml`, or by a key that is no setting.
_READERS: dict[Any, Callable[[str, Any], Any]] = {
    None: _like_its_flag,
    list: _texts,
    dict: _overrides,
    dict[str, list]: lambda key, value: {
        name: _texts(key, items) for name, items in _mapping(key, value, "{neck: [fpn]}").items()
    },
    **dict.fromkeys((str, "label", "model", "caption"), _text),
    "latex_label": _latex_label,
    "columns": _columns,
    "rows": _rows,
    "values": _values,
}
