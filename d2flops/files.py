"""Reading JSON within limits, and writing a file whole or not at all."""

import json
import os
import re
import shutil
from itertools import accumulate
from pathlib import Path
from typing import Any

from d2flops.errors import InputError

LARGEST_JSON_BYTES = 4 << 30
DEEPEST_NESTING = 100

_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?')
_NOT_A_BRACKET = re.compile(r"[^\[\]{}]+")
_STEP = {"[": 1, "{": 1, "]": -1, "}": -1}


def read_text(path: Path) -> str:
    """A text file as editors save them: UTF-8 or UTF-16, with or without a mark, or Latin."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def read_json(path: Path) -> Any:
    if path.is_file() and path.stat().st_size > LARGEST_JSON_BYTES:
        raise InputError(f"{path} is over the limit of 4 GiB for a JSON file. Use a subset of it.")
    text = read_text(path)
    brackets = _NOT_A_BRACKET.sub("", _STRING.sub("", text))
    if max(accumulate(map(_STEP.__getitem__, brackets)), default=0) > DEEPEST_NESTING:
        raise InputError(f"{path} is nested deeper than the limit of {DEEPEST_NESTING} levels.")
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Export it again.") from error


def check_writable(path: Path) -> None:
    """Fail before the work is done, not after."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: there is no folder {path.parent}. Create it first.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: permission denied. Choose another place.")


def check_is_no_input(output: Path, inputs: list[Path]) -> None:
    for path in inputs:
        if os.path.isfile(output) and os.path.isfile(path) and output.samefile(path):
            raise InputError(f"{output} is also an input, and would be lost. Choose another name.")


def write_atomically(path: Path, text: str) -> None:
    content = text.encode("utf-8", errors="replace")
    if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
        path.write_bytes(content)
        return
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        draft.write_bytes(content)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        draft.unlink(missing_ok=True)
