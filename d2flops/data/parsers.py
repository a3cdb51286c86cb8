"""The parsers that datasets need, each behind its limits and with its errors in our words."""

import json
import re
from array import array
from pathlib import Path
from typing import Any, TypeVar
from xml.etree import ElementTree

import msgspec
import yaml

from d2flops.errors import InputError
from d2flops.files import (
    DEEPEST_NESTING,
    invalid_json,
    json_bytes,
    reading,
    too_deep,
    wrong_encoding,
)

Part = TypeVar("Part")

_MOST_MIB = {"YAML": 1, "XML": 16, "text": 256}
_MOST_YAML_VALUES = 1_000_000
SAFE_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# What Python's json writes and msgspec refuses, each with a stand-in of the same length.
_STAND_INS = {b"NaN": b"0.0", b"Infinity": b"0.000000", rb"\ud": rb"\u0"}


class OtherFormat(InputError):  # noqa: N818
    """A path holds no dataset that we read. The user is then told which we do."""


def skim_json(path: Path, part: type[Part]) -> Part | None:
    """Checks a whole file's syntax, but builds only `part`. None if it has another structure.

    The values in `part` must be `msgspec.Raw`. Those are views of the text, which is put back as
    it was once they have been located.
    """
    content = json_bytes(path)
    places = {
        word: array("q", (match.start() for match in re.finditer(re.escape(word), content)))
        for word in _STAND_INS
    }

    def write(word: bytes, spelling: bytes) -> None:
        for at in places[word]:
            content[at : at + len(word)] = spelling

    for word, stand_in in _STAND_INS.items():
        write(word, stand_in)
    try:
        found = msgspec.json.decode(content, type=part)
    except msgspec.ValidationError:
        return None
    except msgspec.DecodeError as error:
        cause, _, byte = str(error).removeprefix("JSON is malformed: ").partition(" (byte ")
        line = content.count(b"\n", 0, int(byte.rstrip(")") or len(content))) + 1
        raise invalid_json(path, f"{cause.lower()} in line {line}") from error
    for word in _STAND_INS:
        write(word, word)
    return found


def read_lines(path: str | Path) -> list[tuple[int, str]]:
    """The lines that are neither empty nor comments, stripped and with their numbers."""
    content = _read_bytes(path, "text")
    with reading(path):
        lines = map(str.strip, content.decode(json.detect_encoding(content)).splitlines())
    return [(number, line) for number, line in enumerate(lines, 1) if line and line[0] != "#"]


_YAML_FIXES = {
    "mapping values are not allowed": "Check its indentation, and quote a text that has a colon.",
    "cannot start any token": "Indent with spaces and not tabs, and quote a text with odd signs.",
}


def read_yaml(path: Path, loader: Any = SAFE_LOADER) -> Any:
    content = _read_bytes(path, "YAML")
    try:
        _check_yaml_limits(content, path)
        return yaml.load(content, loader)
    except InputError:
        raise
    except yaml.reader.ReaderError as error:
        raise wrong_encoding(path) from error
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"{getattr(error, 'problem', error)}" + (
            f" in line {mark.line + 1}" if mark else ""
        )
        fix = next((fix for sign, fix in _YAML_FIXES.items() if sign in cause), "Correct it.")
        raise InputError(f"{path} is not valid YAML: {cause}. {fix}") from error


def _check_yaml_limits(content: bytes, path: Path) -> None:
    """Before anything is built: a few lines of aliases can stand for billions of values."""
    values, sizes, unfinished = 0, dict[str, int](), []
    for event in yaml.parse(content, SAFE_LOADER):
        if isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unfinished.pop()
            sizes[str(anchor)] = values - start
        values += sizes.get(str(event.anchor), 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(unfinished) > DEEPEST_NESTING:
            raise too_deep(path)
        if values > _MOST_YAML_VALUES:
            raise InputError(
                f"{path} is over the limit of {_MOST_YAML_VALUES:,} values, with its aliases "
                "written out. Remove them."
            )


class _TreeWithoutEntities(ElementTree.TreeBuilder):
    """Only a DOCTYPE can declare entities, which may name other files or grow without end."""

    def doctype(self, *_: object) -> None:
        raise ElementTree.ParseError("a DOCTYPE is not allowed")


def read_xml(path: str | Path) -> ElementTree.Element:
    content = _read_bytes(path, "XML")
    try:
        return ElementTree.fromstring(content, ElementTree.XMLParser(target=_TreeWithoutEntities()))
    except (ValueError, LookupError) as error:  # it declares an encoding that expat lacks
        raise wrong_encoding(path) from error
    except ElementTree.ParseError as error:
        with reading(path):  # expat calls a byte of another encoding an invalid token
            content.decode(json.detect_encoding(content))
        raise InputError(f"{path} is not valid XML: {error}. Correct it.") from error


def _read_bytes(path: str | Path, kind: str) -> bytes:
    with reading(path):
        if Path(path).stat().st_size > _MOST_MIB[kind] << 20:
            raise InputError(
                f"{path} is over the limit of {_MOST_MIB[kind]} MiB of {kind}. Use a smaller file."
            )
        return Path(path).read_bytes()
