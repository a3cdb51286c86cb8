"""Reading JSON, wording the errors of reading any file, and writing output files safely."""

import gzip
import io
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from d2flops.errors import InputError

LARGEST_JSON_BYTES = 4 << 30

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 1 << 20


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Turns the errors of reading or parsing a file into an `InputError` that names it."""
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}. Fetch it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise InputError(
            f"Cannot read {path}: its encoding is not UTF-8. Save it as UTF-8."
        ) from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to be read. Check its contents.") from error


def invalid_json(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is not valid JSON: {cause}. Export it again.")


def read_json(path: Path) -> Any:
    return parse_json(json_bytes(path), path)


def parse_json(content: bytes | bytearray, path: Path) -> Any:
    """Parses all or a part of the file at `path`, which errors name."""
    with reading(path):
        try:
            return json.loads(content)
        except ValueError as error:
            raise invalid_json(path, error) from error


def json_bytes(path: Path) -> bytearray:
    """Returns the text of a plain or gzipped JSON file in UTF-8, holding only one copy of it."""
    content = bytearray()
    with reading(path), open(path, "rb") as stored:
        file: Any = stored
        size = path.stat().st_size
        if stored.peek(2).startswith(_GZIP_MAGIC):
            file = gzip.GzipFile(fileobj=stored)
            # A gzip file states its size modulo 4 GiB only, so it is inflated once and not kept.
            # No real JSON shrinks a hundredfold, so the start of such a file stands for all of it.
            ratio = file.seek(LARGEST_JSON_BYTES // 32) // stored.tell()
            is_a_bomb = ratio > 100 and size * ratio > LARGEST_JSON_BYTES
            size = size * ratio if is_a_bomb else file.seek(LARGEST_JSON_BYTES + 1)
            file.seek(0)
        if size > LARGEST_JSON_BYTES:
            raise InputError(f"{path} is over the limit of 4 GiB of JSON. Use a subset of it.")
        with io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), newline="") as text:
            while chunk := text.read(_CHUNK):
                content += chunk.encode()
    return content


def check_writable(path: Path) -> None:
    """Raises if `path` cannot be written, so that a command fails before its work and not after."""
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


def write_atomically(path: Path, content: bytes) -> None:
    """Writes the whole file or leaves it as it was, by renaming a draft."""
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
