"""Reading files within limits, and writing a file whole or not at all."""

import gzip
import io
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

from d2flops.errors import InputError

LARGEST_JSON_BYTES = 4 << 30
DEEPEST_NESTING = 100

_CHUNK = 1 << 20
_BEST_GZIP_RATIO = 1032
_BEST_RATIO_OF_DATA = 100
_ENOUGH_TO_JUDGE = 128 << 20
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_NO_QUOTE_OR_BRACKET = bytes(set(range(256)) - set(b'"[]{}'))
_STEP = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Words the errors that any kind of file can give."""
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}. Fetch it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise wrong_encoding(path) from error


def wrong_encoding(path: str | Path) -> InputError:
    return InputError(f"Cannot read {path}: its encoding is not UTF-8. Save it as UTF-8.")


def too_deep(path: Path) -> InputError:
    return InputError(f"{path} is nested deeper than the limit of {DEEPEST_NESTING} levels.")


def invalid_json(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is not valid JSON: {cause}. Export it again.")


def read_json(path: Path) -> Any:
    return parse_json(json_bytes(path), path)


def parse_json(content: bytes | bytearray, path: Path) -> Any:
    try:
        return json.loads(content)
    except ValueError as error:
        raise invalid_json(path, error) from error


def json_bytes(path: Path) -> bytearray:
    """A JSON file that is within the limits, inflated and in UTF-8. It is in memory only once."""
    content, nesting = bytearray(), _Nesting()
    with reading(path), open(path, "rb") as stored:
        is_gzip = stored.peek(2).startswith(b"\x1f\x8b")
        if _is_too_large(path, is_gzip):
            raise InputError(f"{path} is over the limit of 4 GiB of JSON. Use a subset of it.")
        file = gzip.GzipFile(fileobj=stored) if is_gzip else stored
        with io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), newline="") as text:
            while chunk := text.read(_CHUNK).encode():
                if nesting.deepest_in(chunk) > DEEPEST_NESTING:
                    raise too_deep(path)
                content += chunk
    return content


def _is_too_large(path: Path, is_gzip: bool) -> bool:
    size = path.stat().st_size
    if not is_gzip or not size <= LARGEST_JSON_BYTES < size * _BEST_GZIP_RATIO:
        return size > LARGEST_JSON_BYTES
    # A gzip file states its size modulo 4 GiB only, so it is inflated once without being kept.
    with open(path, "rb") as stored, gzip.open(stored) as file:
        while file.read(_CHUNK):
            ratio = file.tell() / stored.tell()
            is_a_bomb = file.tell() > _ENOUGH_TO_JUDGE and ratio > _BEST_RATIO_OF_DATA
            if (size * ratio if is_a_bomb else file.tell()) > LARGEST_JSON_BYTES:
                return True
    return False


class _Nesting:
    """Follows the depth of a JSON text from chunk to chunk, since parsers take no limit."""

    def __init__(self) -> None:
        self._depth = 0
        self._unfinished = b""  # the start of a string, and of an escape, that a chunk cut off

    def deepest_in(self, chunk: bytes) -> int:
        plain = _ESCAPE.sub(b"", self._unfinished + chunk)
        pieces = plain.translate(None, _NO_QUOTE_OR_BRACKET).replace(b'""', b"").split(b'"')
        self._unfinished = b'"' * (len(pieces) % 2 == 0) + b"\\" * plain.endswith(b"\\")
        steps = map(_STEP.__getitem__, b"".join(pieces[::2]))
        depths = list(accumulate(steps, initial=self._depth))
        self._depth = depths[-1]
        return max(depths)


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
