"""What a run asks of a GPU: the kernels that the host launches, and where it waits for them."""

from typing import NamedTuple


class Kernel(NamedTuple):
    """One operator that reads or writes the GPU's memory."""

    module: str
    #: Such as "convolution", without its namespace.
    operator: str
    macs: int
    #: Read and written together.
    bytes_moved: int
    #: Those of the operands, and then of the results.
    shapes: tuple[tuple[int, ...], ...] = ()
    #: Its first result has a 16-bit type.
    is_half: bool = False
    #: Some operand or result is not laid out in order, or is broadcast.
    is_strided: bool = False
    #: How many views and operators on the host's own tensors came since the last kernel.
    host_operators: int = 0
    #: How many steps must follow one another inside it, as a recurrent layer's do.
    serial_steps: int = 1


class Wait(NamedTuple):
    """The host stops until the GPU has finished all that was launched."""

    module: str
    #: The file and the line number, as in "head.py:12", and the code on that line.
    line: str
    code: str
    #: What is copied between the host and the GPU meanwhile.
    bytes_copied: int = 0


class Launches(NamedTuple):
    """The kernels and waits of one run, in order."""

    steps: tuple[Kernel | Wait, ...]
