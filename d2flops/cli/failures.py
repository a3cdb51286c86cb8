"""Any exception as one short message."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from d2flops.errors import Error, InputError, first_line


def explain(error: BaseException) -> str:
    if isinstance(error, Error):
        return str(error)
    place = ""
    if "torch" in sys.modules:
        from d2flops.runtime.source_lines import failing_line

        line = failing_line(error)
        is_ours = not line.number or os.path.basename(line.file).startswith(("d2flops", "<"))
        place = "" if is_ours else f" at {line}"
    cause = first_line(error).rstrip(".")
    return f"{type(error).__name__}{place}: {cause}. --verbose shows the traceback."


_ADVICE = {
    "not supported on CPU": " Without a GPU, `d2flops analyze --mode capacity` can still count it.",
    "more than 1 value per channel": " Its batch norm cannot train on the command's one image: "
    "call d2flops.analyze with a batch of two.",
}


@contextmanager
def naming(sample: Callable[[], str]) -> Iterator[None]:
    """Say which sample the model failed on."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        advice = "".join(text for sign, text in _ADVICE.items() if sign in str(error))
        raise InputError(f"The model failed on {sample()}: {explain(error)}{advice}") from error
