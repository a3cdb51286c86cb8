"""A model's exception as one short message."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from d2flops.errors import Error, ModelError, first_line

NEEDS_TWO_IMAGES = "more than 1 value per channel"
_WITHOUT_A_GPU = ' Without a GPU, its cost can still be counted with `mode="capacity"`.'
# By a phrase in the model's own message.
_ADVICE = {
    "not supported on CPU": _WITHOUT_A_GPU,
    "implementation for device cpu not found": f" This operator needs a GPU.{_WITHOUT_A_GPU}",
    "allocate memory": " This machine has too little memory for it. Use a smaller batch or size.",
    NEEDS_TWO_IMAGES: " Its batch norm cannot train on one image: use `batch_size=2`.",
}
_OUR_INPUTS = (
    " d2flops made these inputs, and they may not be the model's kind. If it needs a certain size, "
    "pass `shape=`. For the project's own inputs, pass `mapper=` or `loader=`."
)


def explain(error: BaseException) -> str:
    """Our own message as it is. Any other with its type, and the user's line that raised it."""
    if isinstance(error, Error):
        return str(error)
    place = ""
    if "torch" in sys.modules:  # otherwise no model has run
        from d2flops.torch_utils.source_lines import failing_line

        line = failing_line(error)
        is_ours = not line.number or os.path.basename(line.file).startswith(("d2flops", "<"))
        place = "" if is_ours else f" at {line}"
    if isinstance(error, SystemExit):
        return (
            f"The model's or the setup's code called sys.exit({error.code!r}){place}. "
            'Put what a script does under `if __name__ == "__main__":`.'
        )
    return f"{type(error).__name__}{place}: {first_line(error).rstrip('.')}."


@contextmanager
def naming(sample: Callable[[], str], we_made_it: bool) -> Iterator[None]:
    """Say which sample the model failed on. `we_made_it` is false for a project's own inputs."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        advice = "".join(text for phrase, text in _ADVICE.items() if phrase in str(error))
        advice = advice or _OUR_INPUTS * we_made_it
        raise ModelError(f"The model failed on {sample()}: {explain(error)}{advice}") from error
