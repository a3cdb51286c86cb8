"""The keys of a table's description, and how each one's value is read. See docs/tables.md.

The description is a YAML file's content or a Python mapping, which may also hold objects.
"""

import math
import os
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

from d2flops import setting_types as types
from d2flops.errors import InputError, UnknownNameError, suggestion
from d2flops.results.table_data import BIBTEX_KEYS, FIRST_COLUMN, LATEX_LABEL, Value
from d2flops.settings import Model, Settings, declared
from d2flops.tables.rows import MOST_ROWS
from d2flops.tables.table_yaml import Spelled, with_values

SETTINGS = declared(Model, Settings, command="table")
_NAME_OF_KEY = {setting.key or name: name for name, setting in SETTINGS.items()}
ROW_KEYS = ["label", "values", "series", "cite", "model", *_NAME_OF_KEY]
# A model or a setting at the top holds for each row that does not have its own.
TOP_KEYS = [*"rows columns headings caption latex_label accuracy cost model".split(), *_NAME_OF_KEY]
_OTHER_NAMES = {"overrides": "set", "name": "label", "report": "model", "config": "model"}
_OTHER_NAMES |= {"family": "series", "group": "series"}


def read_keys(entry: Any, known: list[str]) -> dict[str, Any]:
    """Convert a row, or the top, to what `count` would be given. A key may be empty."""
    if not isinstance(entry, Mapping):
        raise InputError("A row is a mapping, such as {label: Ours, model: ours.yaml}.")
    converted = {}
    for key, value in entry.items():
        if key not in known:
            raise UnknownNameError(f"There is no key {key!r} here.{_hint(str(key), value, known)}")
        name: str = _NAME_OF_KEY.get(key) or key
        read = _READERS[SETTINGS[name].type.in_yaml if name in SETTINGS else key]
        is_empty = (value is None and key != "rows") or (key == "model" and value == "")
        converted[name] = None if is_empty else read(key, value)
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
    if not isinstance(value, str | os.PathLike | Real):
        raise InputError(f"`{key}` takes one text. Put it in quotes if it has brackets or a colon.")
    return str(value)


def _text_or_object(key: str, value: Any) -> Any:
    """An object, such as a module or a function, is checked where it is used."""
    is_plain = isinstance(value, str | os.PathLike | Real | list | tuple | dict)
    return _text(key, value) if is_plain else value


def _texts(key: str, value: Any) -> list[Any]:
    items = value if isinstance(value, list | tuple) else [value]
    return [item if callable(item) else _text(key, item) for item in items]


def _latex_label(key: str, value: Any) -> str:
    if not LATEX_LABEL.fullmatch(_text(key, value)):
        raise InputError(f"`{key}` takes letters, digits and any of :._- as in tab:cost.")
    return str(value)


def _cite(key: str, value: Any) -> str:
    if not BIBTEX_KEYS.fullmatch(_text(key, value)):
        raise InputError(f"`{key}` takes letters, digits and any of :._/,+- as in carion2020.")
    return str(value)


def _columns(key: str, value: Any) -> list[str]:
    is_a_list = isinstance(value, list | tuple)
    if not is_a_list or not all(isinstance(item, str) and item for item in value):
        raise InputError("`columns` takes a list of names, such as [AP, parameters, macs].")
    return list(dict.fromkeys(map(str, value)))


def _headings(key: str, value: Any) -> dict[str, str]:
    headings = _mapping(key, value, '{parameters: "Params (M)"}')
    if empty := [name for name, text in headings.items() if text is None]:
        raise InputError(
            f"The heading of {empty[0]!r} is empty. Put one that starts with # in quotes."
        )
    return {name: _text(f"{key}: {name}", text) for name, text in headings.items()}


def _rows(key: str, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple) or not value:
        raise InputError("`rows` takes a list, with a line such as `- {model: ours.yaml}` each.")
    if len(value) > MOST_ROWS:
        raise InputError(f"It has {len(value):,} rows, and the limit is {MOST_ROWS}. Split it.")
    return list(value)


def _like_its_flag(key: str, value: Any) -> Any:
    """YAML's own numbers, booleans and lists as they are, and any other text as the flag's."""
    kind = SETTINGS[key].type
    # YAML would read the shape 0x64 as a hexadecimal number.
    is_text = type(value) is str or (kind is types.SHAPE and isinstance(value, str))
    try:
        return kind.parse(value) if kind.parse and is_text else with_values(value)
    except InputError as error:
        raise InputError(f"`{key}` {error}.") from error


def _mapping(key: str, value: Any, example: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"`{key}` takes a mapping, such as {example}.")
    for name, item in value.items():
        if item is None and (isinstance(name, Spelled) or set(str(name)) & set(":=")):
            raise InputError(
                f"`{key}` has {str(name)!r} with no value. Write {example}: with a space after "
                "the colon, and a point in a number."
            )
    return {str(name): item for name, item in value.items()}


def _overrides(key: str, value: Any) -> dict[str, Any]:
    """Read `set`. A number stays text, so that the family reads it as it would read a flag's."""
    return {
        name: str(item) if _is_a_number(item) else with_values(item)
        for name, item in _mapping(key, value, "{MODEL.RESNETS.DEPTH: 101}").items()
    }


def _is_a_number(item: Any) -> bool:
    return isinstance(item, Spelled) and not isinstance(item.value, bool)


def _values(key: str, value: Any) -> dict[str, Value]:
    found: dict[str, Value] = {}
    for name, item in _mapping(key, value, "{AP: 37.9}").items():
        if name == FIRST_COLUMN:
            raise InputError(f"d2flops fills the column {name!r}. Give your value another name.")
        if hasattr(item, "numpy"):  # a tensor, whose NumPy scalar prints with the digits it has
            item = item.detach().cpu().numpy()[()]
        if item is not None and item == item:  # pandas has NaN for a missing value
            found[name] = _value(name, item)
    return found


def _value(name: str, item: Any) -> Value:
    """The number that `item` is, unless that would be spelled otherwise than it was typed."""
    text, number = _text(name, item), with_values(item)
    if isinstance(number, Real) and not isinstance(number, bool) and math.isfinite(number):
        number = int(number) if isinstance(number, Integral) else float(str(number))
        return number if str(number) == text else text
    return text


# By a setting's `in_yaml`, or by a key that is no setting.
_READERS: dict[Any, Callable[[str, Any], Any]] = {
    None: _like_its_flag,
    list: _texts,
    dict: _overrides,
    dict[str, list]: lambda key, value: {
        name: _texts(key, items) for name, items in _mapping(key, value, "{neck: [fpn]}").items()
    },
    **dict.fromkeys((str, "model"), _text_or_object),
    **dict.fromkeys(("label", "series", "caption", "accuracy", "cost"), _text),
    "headings": _headings,
    "latex_label": _latex_label,
    "cite": _cite,
    "columns": _columns,
    "rows": _rows,
    "values": _values,
}
