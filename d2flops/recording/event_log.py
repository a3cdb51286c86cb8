"""The list of what one run did."""

from collections.abc import Callable, Iterable

from d2flops.costs import Charge
from d2flops.recording.events import Entry, is_forward_contraction, is_work


class Ledger:
    """A run's entries, in the order that they happened. Nothing else changes the list."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []
        #: The MACs of all the entries so far.
        self.macs = 0
        #: How many forward contractions were ever added. It serves as a clock, so it never falls.
        self.contractions = 0

    def __len__(self) -> int:
        """The position of the next entry, to pass to the methods below."""
        return len(self._entries)

    def add(self, *entries: Entry) -> None:
        self._entries += entries
        self.macs += _macs(entries)
        self.contractions += sum(map(is_forward_contraction, entries))

    def since(self, start: int) -> list[Entry]:
        return self._entries[start:]

    def has_work_since(self, start: int) -> bool:
        return any(map(is_work, self._entries[start:]))

    def take_back(self, start: int, is_unwanted: Callable[[Entry], bool]) -> list[Entry]:
        """Remove and return the unwanted entries from `start` on."""
        recent = self._entries[start:]
        removed = [entry for entry in recent if is_unwanted(entry)]
        self._entries[start:] = [entry for entry in recent if not is_unwanted(entry)]
        self.macs -= _macs(removed)
        return removed


def _macs(entries: Iterable[Entry]) -> int:
    return sum(entry.cost.macs for entry in entries if type(entry) is Charge)
