"""Which memory derives from the pixels. A mark sits on the storage, so views share it."""

import enum

from d2flops.recording.taint.storage_table import StorageTable


class Taint(enum.IntEnum):
    """What is known of a tensor that derives from the pixels."""

    #: Nothing. In capacity mode its memory does not hold its values.
    UNKNOWN = 1
    # The others are for capacity mode.
    #: An unknown condition, cast to numbers.
    MASK = 2
    #: What `unique` returned.
    DISTINCT = 3
    #: Its memory holds stand-in values, which real arithmetic keeps consistent.
    ASSUMED = 4
    #: How many elements pass a filter, or a value that follows from that alone.
    COUNT = 5
    #: An unknown condition and a real one. The memory holds the real one.
    LIMITED = 6


HOLDS_VALUES = (Taint.ASSUMED, Taint.COUNT, Taint.LIMITED)

#: A tensor without a mark is real.
TaintTable = StorageTable[Taint]
