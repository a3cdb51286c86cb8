"""The types that a setting can have: how a value is checked, and how it is read from text.

`settings.py` gives each setting one of these. It imports no torch.
"""

import os
import re
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

from d2flops.errors import InputError
from d2flops.gpus.cards import key_of

_BYTES_IN = {"mib": 2**20, "gib": 2**30, "tib": 2**40, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_OPTIMIZERS = {"sgd": "sgd"} | dict.fromkeys(("adam", "adamw", "adamax", "nadam", "radam"), "adam")


class SettingType(NamedTuple):
    """How the values of a setting are checked, typed on a command line and written in YAML."""

    #: Given the setting's name and a value, returns the value in its usual form, or raises.
    check: Callable[[str, Any], Any]
    #: Reads the text after a flag. A switch has none.
    parse: Callable[[str], Any] | None = str
    #: For a flag that may be repeated: joins the list of what `parse` returned.
    join: Callable[[list[Any]], Any] | None = None
    #: What a table file holds: `str`, `list` of texts, `dict`, or `dict[str, list]`. None takes
    #: YAML's own numbers and booleans, and reads any other text as the flag's.
    in_yaml: Any = None


def _instance(kinds: Any, expected: str) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, kinds):
            raise InputError(f"`{name}=` takes {expected}, not a {type(value).__name__}.")
        return value

    return check


def _switch(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise InputError(f"`{name}=` is {value!r}. Use True or False.")
    return bool(value)


def _is_whole(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def whole_number(least: int, most: int | None = None, word_for_none: str = "") -> SettingType:
    """An integer within limits. A flag spells None as `word_for_none`, if there is one."""

    def check(name: str, value: Any) -> int:
        if not _is_whole(value, least) or (most and value > most):
            limits = f"{least} to {most:,}" if most else f"{least} or more"
            other = f", or None for {word_for_none}" if word_for_none else ""
            raise InputError(f"`{name}=` is {value!r}. Use a whole number, {limits}{other}.")
        return int(value)

    def parse(text: str) -> int | None:
        if word_for_none and text.lower() == word_for_none:
            return None
        if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) < least:
            other = f", or {word_for_none!r}" if word_for_none else ""
            raise InputError(f"{text!r} must be a whole number, at least {least}{other}")
        return int(text)

    return SettingType(check, parse)


def one_of(*choices: str) -> SettingType:
    def check(name: str, value: Any) -> str:
        if value not in choices:
            known = " or ".join(map(repr, choices))
            raise InputError(f"Unknown {name} {value!r}. For `{name}=`, use {known}.")
        return value

    return SettingType(check)


def _optimizer(name: str, value: Any) -> str:
    if str(value).lower() not in _OPTIMIZERS:
        raise InputError(
            f"Unknown {name} {value!r}. For `{name}=`, use 'sgd' if it keeps one tensor for each "
            "parameter, or 'adam' if it keeps two."
        )
    return _OPTIMIZERS[value.lower()]


def _shape(name: str, value: Any) -> tuple[int, ...]:
    sides = value if isinstance(value, tuple | list) else ()
    if len(sides) != 2 or not all(_is_whole(side, least=1) for side in sides):
        raise InputError(f"`{name}=` is {value!r}. Use (height, width), such as (800, 1216).")
    return tuple(map(int, sides))


def parse_shape(text: str) -> tuple[int, int]:
    sides = [side.strip() for side in re.split(r"[xX×]", text)]
    if len(sides) != 2 or not all(re.fullmatch(r"0*[1-9][0-9]{0,17}", side) for side in sides):
        raise InputError(f"{text!r} must be HEIGHTxWIDTH, such as 800x1216")
    return int(sides[0]), int(sides[1])


def _bytes(name: str, size: Any) -> int:
    """Read a size such as "16GiB". A small number was surely meant as gigabytes, and is refused."""
    if _is_whole(size, least=_BYTES_IN["mb"]):
        return int(size)
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([a-z]+)", str(size).strip().lower())
    if not found or found[2] not in _BYTES_IN or not float(found[1]):
        raise InputError(f"`{name}=` is {size!r}. Use a size in GiB, MiB, GB or MB, as in 16GiB.")
    return int(float(found[1]) * _BYTES_IN[found[2]])


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set) else [value]


def _texts(name: str, value: Any) -> tuple[str, ...]:
    texts = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f'`{name}=` takes a text or a list of texts, such as ["cat", "dog"].')
    if not texts or not all(text.strip() for text in texts):
        advice = "Name what to find, such as cat."
        raise InputError(f"`{name}=` is empty or has an empty text. {advice}")
    return texts


def _inputs(name: str, value: Any) -> list[str]:
    """They are parsed once the model is built, so that an error can show its signature."""
    if not all(isinstance(text, str) for text in _as_list(value)):
        raise InputError(f'`{name}=` takes a list of texts, such as ["1x4xHxW", "1x77:int64"].')
    return _as_list(value)


def _code(name: str, value: Any) -> Any:
    if not (isinstance(value, str) or callable(value)):
        raise InputError(f'`{name}=` takes a function, a class or a name, "module:name".')
    return value


def _modules(name: str, value: Any) -> list[str]:
    for module in _as_list(value):
        if not (isinstance(module, str) and all(map(str.isidentifier, module.split(".")))):
            raise InputError(f"`{name}=` has {module!r}. Name a module as `import` does: adet._C")
    return _as_list(value)


def _parse_override(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f"{text!r} must be KEY=VALUE")
    return key.strip(), value


def _parts(name: str, value: Any) -> dict[str, list[str]]:
    is_mapping = isinstance(value, Mapping)
    parts = {part: _as_list(modules) for part, modules in value.items()} if is_mapping else {}
    pairs = [(part, module) for part, modules in parts.items() for module in modules]
    if not is_mapping or not all(p and isinstance(p, str) and isinstance(m, str) for p, m in pairs):
        raise InputError(f'`{name}=` takes a dict, such as {{"neck": ["fpn", "encoder"]}}.')
    part_of: dict[str, str] = {}
    for part, module in pairs:
        if part_of.setdefault(module, part) != part:
            raise InputError(f"`{name}=` puts {module!r} in two parts. Choose one of them.")
    return parts


def _parse_part(text: str) -> tuple[str, list[str]]:
    part, _, listed = text.partition("=")
    modules = [module.strip() for module in listed.split(",")]
    if not part.strip() or not all(modules):
        raise InputError(f"{text!r} must be NAME=MODULE[,MODULE]")
    return part.strip(), modules


def _join_parts(given: list[tuple[str, list[str]]]) -> dict[str, list[str]]:
    parts: dict[str, list[str]] = {}
    for part, modules in given:
        parts.setdefault(part, []).extend(modules)
    return parts


_PATH = str | os.PathLike
SWITCH = SettingType(_switch, parse=None)
SHAPE = SettingType(_shape, parse_shape)
BYTES = SettingType(_bytes)
DEVICE = SettingType(lambda name, value: value, in_yaml=str)  # only torch can tell, later
PATH = SettingType(_instance(_PATH, "a path"), in_yaml=str)
#: On a command line, each model gets one of these.
PATH_FOR_EACH = PATH._replace(join=list)
DATASET = SettingType(
    _instance(_PATH, "a path or a dataset's name (for ready inputs, call analyze_dataset)"),
    in_yaml=str,
)
TEXTS = SettingType(_texts, join=list, in_yaml=list)
INPUTS = SettingType(_inputs, join=list, in_yaml=list)
MODULES = SettingType(_modules, join=list, in_yaml=list)
#: A function or class of the user's, or its name as "module:function".
CODE = SettingType(_code, in_yaml=str)
CODES = SettingType(
    lambda name, value: [_code(name, code) for code in _as_list(value)], join=list, in_yaml=list
)
OVERRIDES = SettingType(
    _instance(Mapping, "a dict of keys and values"), _parse_override, join=dict, in_yaml=dict
)
PARTS = SettingType(_parts, _parse_part, _join_parts, dict[str, list])
GPU = SettingType(key_of, in_yaml=str)
OPTIMIZER = SettingType(_optimizer)
