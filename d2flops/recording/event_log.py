"""The list of what one run did."""

from collections.abc import Callable, Iterable

from d2flops.costs import CountedOp
from d2flops.recording.events import Event, is_forward_contraction, is_work


class EventLog:
    """A run's entries, in the order that they happened. Nothing else changes the list."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        #: The MACs of all the entries so far.
        self.macs = 0
        #: How many forward contractions were ever added. It serves as a clock, so it never falls.
        self.contractions = 0

    def __len__(self) -> int:
        """The position of the next entry, to pass to the methods below."""
        return len(self._events)

    def add(self, *events: Event) -> None:
        self._events += events
        self.macs += _macs(events)
        self.contractions += sum(map(is_forward_contraction, events))

    def since(self, start: int) -> list[Event]:
        return self._events[start:]

    def has_work_since(self, start: int) -> bool:
        return any(map(is_work, self._events[start:]))

    def take_back(self, start: int, is_unwanted: Callable[[Event], bool]) -> list[Event]:
        """Remove and return the unwanted entries from `start` on."""
        recent = self._events[start:]
        removed = [event for event in recent if is_unwanted(event)]
        self._events[start:] = [event for event in recent if not is_unwanted(event)]
        self.macs -= _macs(removed)
        return removed


def _macs(events: Iterable[Event]) -> int:
    return sum(event.cost.macs for event in events if type(event) is CountedOp)
