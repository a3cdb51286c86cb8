"""Small pieces of English that many sentences need."""

from collections.abc import Sequence


def plural(count: int, noun: str, ending: str = "s") -> str:
    """A count with its noun: "1 image", or "2,000 images"."""
    return f"{count:,} {noun}{'' if count == 1 else ending}"


def listed(names: Sequence[str], most: int = 3) -> str:
    """The first `most` names, and how many are left out: "a, b, c and 2 more"."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def joined(words: Sequence[str]) -> str:
    """All the words: "a, b and c"."""
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))
