"""Small pieces of English that many sentences need."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

#: What `folded` returns within `folding`. Its groups are the summary and the rest.
FOLD = re.compile("\x02([^\x02-\x04]*)\x03([^\x02-\x04]*)\x04")
_can_fold = ContextVar("can fold", default=False)


def plural(count: int, noun: str, ending: str = "s") -> str:
    """A count with its noun: "1 image", or "2,000 images"."""
    return f"{count:,} {noun}{'' if count == 1 else ending}"


def listed(names: Sequence[str], most: int = 3) -> str:
    """The first `most` names, and how many are left out: "a, b, c and 2 more"."""
    shown, rest = ", ".join(names[:most]), names[most:]
    return f"{shown} {folded(f'and {len(rest):,} more', rest)}" if rest else shown


def folded(summary: str, rest: Sequence[str]) -> str:
    """A summary such as "2 more", which in HTML opens to show the `rest`."""
    return f"\x02{summary}\x03{', '.join(rest)}\x04" if _can_fold.get() else summary


@contextmanager
def folding() -> Iterator[None]:
    """Sentences made in this block keep what their lists leave out, as a `FOLD`."""
    token = _can_fold.set(True)
    try:
        yield
    finally:
        _can_fold.reset(token)


def joined(words: Sequence[str]) -> str:
    """All the words: "a, b and c"."""
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))
