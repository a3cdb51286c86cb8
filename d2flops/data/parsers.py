"""Parsing the JSON, YAML, XML and text files of datasets, with size limits and short errors."""

import json
import re
from array import array
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import msgspec
import yaml

from d2flops.errors import InputError, first_line
from d2flops.files import invalid_json, json_bytes, reading

SAFE_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_MOST_MIB = {"YAML": 1, "XML": 16, "text": 256}
_MOST_YAML_VALUES = 1_000_000
_DEEPEST_YAML = 100
_YAML_FIXES = {
    "mapping values are not allowed": "Check its indentation, and quote a text that has a colon.",
    "cannot start any token": "Indent with spaces and not tabs, and quote a text with odd signs.",
}
# Python's json writes NaN, infinities and lone surrogates, which msgspec refuses. Each has a valid
# substitute of the same length.
_SUBSTITUTES = {b"NaN": b"0.0", b"Infinity": b"0.000000", rb"\ud": rb"\u0"}


class OtherFormat(InputError):  # noqa: N818
    """A path holds no dataset in a known format. `load_dataset` adds the list of formats."""


def split_json(path: Path, structure: Any) -> Any:
    """Checks a JSON file's syntax and splits it into pieces of text, without building its values.

    `structure` is a msgspec type whose leaves are `msgspec.Raw`, such as `dict[str, Raw]`. Returns
    a value of that type, or None if the file has another structure.
    """
    content = json_bytes(path)
    offsets = {
        word: array("q", (match.start() for match in re.finditer(re.escape(word), content)))
        for word in _SUBSTITUTES
    }

    def overwrite(word: bytes, spelling: bytes) -> None:
        for offset in offsets[word]:
            content[offset : offset + len(word)] = spelling

    for word, substitute in _SUBSTITUTES.items():
        overwrite(word, substitute)
    try:
        with reading(path):
            pieces = msgspec.json.decode(content, type=structure)
    except msgspec.ValidationError:
        return None
    except msgspec.DecodeError as error:
        cause, _, byte = str(error).removeprefix("JSON is malformed: ").partition(" (byte ")
        line = content.count(b"\n", 0, int(byte.rstrip(")") or len(content))) + 1
        raise invalid_json(path, f"{cause.lower()} in line {line}") from error
    for word in _SUBSTITUTES:
        overwrite(word, word)  # the pieces are views of `content`, so they get the true text back
    return pieces


def read_lines(path: str | Path) -> list[tuple[int, str]]:
    """Returns the number and stripped text of each line that is neither empty nor a comment."""
    lines = map(str.strip, _read_text(path, "text").splitlines())
    return [(number, line) for number, line in enumerate(lines, 1) if line and line[0] != "#"]


def read_yaml(path: Path, loader: Any = SAFE_LOADER) -> Any:
    text = _read_text(path, "YAML")
    try:
        _check_yaml_limits(text, path)
        with reading(path):  # an alias within its own anchor can make a loader recurse for ever
            return yaml.load(text, loader)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        cause = getattr(error, "problem", None) or first_line(error)
        mark = getattr(error, "problem_mark", None)
        line = f" in line {mark.line + 1}" if mark else ""
        fix = next((fix for sign, fix in _YAML_FIXES.items() if sign in cause), "Correct it.")
        raise InputError(f"{path} is not valid YAML: {cause}{line}. {fix}") from error


def _check_yaml_limits(text: str, path: Path) -> None:
    """Refuses YAML that is unsafe to build.

    Deep nesting crashes PyYAML's C loader, and a few aliases can stand for billions of values.
    """
    values, unfinished = 0, []
    sizes: dict[str, int] = {}  # how many values each anchor stands for
    for event in yaml.parse(text, SAFE_LOADER):
        if isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unfinished.pop()
            sizes[str(anchor)] = values - start
        values += sizes.get(str(event.anchor), 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(unfinished) > _DEEPEST_YAML:
            raise InputError(f"{path} is nested deeper than the limit of {_DEEPEST_YAML} levels.")
        if values > _MOST_YAML_VALUES:
            raise InputError(
                f"{path} is over the limit of {_MOST_YAML_VALUES:,} values, with its aliases "
                "written out. Remove them."
            )


class _TreeWithoutEntities(ElementTree.TreeBuilder):
    """Refuses a DOCTYPE, whose entities may name other files or grow without end."""

    def doctype(self, *_: object) -> None:
        raise ElementTree.ParseError("a DOCTYPE is not allowed")


def read_xml(path: str | Path) -> ElementTree.Element:
    with reading(path):
        content = _read_bytes(path, "XML")
    try:
        return ElementTree.fromstring(content, ElementTree.XMLParser(target=_TreeWithoutEntities()))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(
            f"{path} is not valid XML: {error}. Correct it, and check that its encoding is UTF-8."
        ) from error


def _read_text(path: str | Path, kind: str) -> str:
    with reading(path):
        content = _read_bytes(path, kind)
        return content.decode(json.detect_encoding(content))


def _read_bytes(path: str | Path, kind: str) -> bytes:
    limit = _MOST_MIB[kind]
    if Path(path).stat().st_size > limit << 20:
        raise InputError(f"{path} is over the limit of {limit} MiB of {kind}. Use a smaller file.")
    return Path(path).read_bytes()
