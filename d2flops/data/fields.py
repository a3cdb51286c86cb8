"""Normalizing the ids, sizes, class names and numbers that annotation files hold."""

import math
import re
from collections.abc import Iterable
from typing import Any

from d2flops.data.dataset import Size, check_size
from d2flops.errors import InputError

_UNSTATED = (None, "", 0, "0", "0.0")


def id_order(identifier: Any) -> tuple[Any, ...]:
    """Returns a key by which 7, 7.0 and "7" are equal, and "img9" sorts before "img10"."""
    if type(identifier) is int:
        return "", identifier, ""
    text = re.sub(r"^(\d+)\.0*$", r"\1", str(identifier).strip())
    parts = re.split(r"([0-9]{1,18})", text)
    return tuple(int(part) if index % 2 else part for index, part in enumerate(parts))


def name_order(path: str) -> tuple[Any, ...]:
    return id_order(path), path


def stated_size(fields: dict[str, Any], name: str) -> Size | None:
    """Checks "height" and "width", or returns None if one is missing or 0. Errors say `name`."""
    height, width = fields.get("height"), fields.get("width")
    if height in _UNSTATED or width in _UNSTATED:
        return None
    return check_size((_side(height, "height", name), _side(width, "width", name)), name)


def _side(value: Any, key: str, name: str) -> int:
    try:
        if not isinstance(value, bool) and float(value).is_integer() and float(value) > 0:
            return int(float(value))
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{name} has {key} {value!r:.40}. It must be a whole number of pixels.")


def category_names(names: Iterable[Any]) -> list[str]:
    """Returns the names as text, with "class N" for a blank one, or [] if all are blank."""
    texts = ["" if name is None else str(name).strip() for name in names]
    return [text or f"class {label}" for label, text in enumerate(texts)] if any(texts) else []


def finite(value: Any) -> float:
    if not math.isfinite(float(value)):
        raise ValueError(value)
    return float(value)
