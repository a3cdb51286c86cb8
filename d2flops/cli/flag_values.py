"""Reading the text of one flag."""

import argparse
import re
from pathlib import Path

from d2flops.errors import InputError
from d2flops.settings import shape_from_text


def _whole_number(least: int, text: str, also: str = "") -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number, at least {least}{also}")
    return int(text)


def positive(text: str) -> int:
    return _whole_number(1, text)


def natural(text: str) -> int:
    return _whole_number(0, text)


def sample_count(text: str) -> int | None:
    return None if text.lower() == "all" else _whole_number(1, text, ", or 'all'")


def shape(text: str) -> tuple[int, int]:
    try:
        return shape_from_text(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def override(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise argparse.ArgumentTypeError(f"{text!r} must be KEY=VALUE")
    return key.strip(), value


def sweep(text: str) -> tuple[str, list[str]]:
    """A comma within brackets or quotes belongs to its value."""
    key, _, listed = text.partition("=")
    values, depth = [""], 0
    for piece in re.findall(r""" "[^"]*" | '[^']*' | . """, listed, re.VERBOSE | re.DOTALL):
        depth += (piece in "([{") - (piece in ")]}")
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    values = [value.strip() for value in values]
    if depth or not key.strip() or not all(values):
        raise argparse.ArgumentTypeError(f"{text!r} must be KEY=V1,V2, with its brackets closed")
    return key.strip(), values


def part(text: str) -> tuple[str, list[str]]:
    name, _, listed = text.partition("=")
    modules = [module.strip() for module in listed.split(",")]
    if not name.strip() or not all(modules):
        raise argparse.ArgumentTypeError(f"{text!r} must be NAME=MODULE[,MODULE]")
    return name.strip(), modules


def path(text: str) -> Path:
    return Path(text).expanduser()


def indices(text: str) -> list[int]:
    return [natural(part) for part in text.replace(",", " ").split()]
