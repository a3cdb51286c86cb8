"""Reading the units that users type: in a quoted figure such as "86 G", and in a heading."""

import re
from decimal import Decimal
from typing import NamedTuple

from d2flops.errors import InputError
from d2flops.results.columns import BYTES, COUNT, MILLISECONDS, PER_SECOND, Unit

#: The size of each suffix, in lower case. Papers write B for a billion parameters.
_SIZES: dict[Unit, dict[str, int]] = {
    COUNT: {"k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9, "t": 10**12}
    | {"million": 10**6, "millions": 10**6, "billion": 10**9, "billions": 10**9},
    BYTES: {"kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30},
    MILLISECONDS: {"ms": 1, "s": 1000},
    PER_SECOND: {"fps": 1},
}
_EXAMPLES = {
    COUNT: "86 G or 41.3 M",
    BYTES: "3.5 GB or 512 MiB",
    MILLISECONDS: "12.5 ms",
    PER_SECOND: "28 FPS",
}
# Papers print 86 or 1382 under a heading of billions, so a count below this has lost its unit.
_LEAST_WITHOUT_A_SUFFIX = 10_000
_FIGURE = re.compile(
    r"(\d{1,30}(?:\.\d{1,30})?(?:e[+-]?\d\d?)?) ?([a-z]*?) ?(?:flops?|macs?|adds|params?)?",
    re.ASCII,
)
# As in "Params (M)", "Time [ms]" and "Params/M", or in "GFLOPs".
_IN_A_HEADING = re.compile(
    r"[(\[/] ?([a-z]+) ?(?:[)\]]|$)|(?<![\w-])([kmgbt])[- ]?(?:flops?|macs?|ops|params?|acts)\b"
)


class QuotedFigure(NamedTuple):
    """A published figure, in the units that d2flops counts in."""

    value: float
    #: How many significant digits were published.
    digits: int


def quoted_figure(name: str, typed: object, unit: Unit, heading: str) -> QuotedFigure:
    """Read the value that a quoted row gives for the column `name`, which has this heading."""
    sizes = _SIZES.get(unit, {})
    found = _FIGURE.fullmatch(" ".join(str(typed).lower().split()))
    if found and found[2] in ("", *sizes):
        number, size, is_a_count = Decimal(found[1]), sizes.get(found[2]), unit in (COUNT, BYTES)
        if size is None and is_a_count and not 0 < number < _LEAST_WITHOUT_A_SUFFIX:
            number, size = number.normalize(), 1  # its final zeros were not published
        if size := size or size_in_heading(heading, unit) or (None if is_a_count else 1):
            value, digits = number * size, len(number.as_tuple().digits)
            return QuotedFigure(int(value) if value == int(value) else float(value), digits)
    example = f" and its unit, as in {_EXAMPLES[unit]}" if sizes else ""
    raise InputError(
        f"`{name}` is {str(typed)!r}. Write one number{example}, with no comma or other mark."
    )


def size_in_heading(heading: str, unit: Unit) -> int | None:
    """The size of the unit that a heading names, if it names one."""
    sizes = _SIZES.get(unit, {})
    suffixes = map("".join, _IN_A_HEADING.findall(heading.lower()))
    return next((sizes[suffix] for suffix in suffixes if suffix in sizes), None)
