"""What a running frame's bytecode says about the value that it is waiting for."""

import dis
import math
import re
from bisect import bisect_right
from functools import lru_cache
from types import CodeType, FrameType

_LOADS_ONE_OPERAND = re.compile(
    r"(LOAD_(CONST|SMALL_INT|FAST|FAST_BORROW|FAST_CHECK|DEREF|GLOBAL|NAME) (LOAD_ATTR )*)?"
)


@lru_cache(maxsize=256)
def _instructions(code: CodeType) -> tuple[list[int], list[dis.Instruction]]:
    instructions = list(dis.get_instructions(code))
    return [instruction.offset for instruction in instructions], instructions


def running_instruction(frame: FrameType) -> int:
    """Its number in the function. Unlike `f_lasti`, that stays as Python optimises hot code."""
    offsets, instructions = _instructions(frame.f_code)
    number = bisect_right(offsets, frame.f_lasti) - 1
    return number + (instructions[number].opname == "PRECALL")  # Python 3.11 may call from either


def result_is_only_compared(frame: FrameType) -> bool:
    """Whether the running call's result goes straight into one `<`, `<=`, `>` or `>=`."""
    between = ""
    for instruction in _instructions(frame.f_code)[1][running_instruction(frame) + 1 :]:
        if instruction.opname == "COMPARE_OP":
            return instruction.argval in ("<", "<=", ">", ">=")
        between += f"{instruction.opname} "
        if not _LOADS_ONE_OPERAND.fullmatch(between):
            break
    return False


def numbers_in(code: CodeType) -> list[float]:
    """The numbers that are written in a function, in rising order."""
    written = (value for value in code.co_consts if type(value) in (int, float))
    return sorted(set(filter(math.isfinite, written)))
