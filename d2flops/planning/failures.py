"""Turning an exception from the user's model or code into one short message."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from d2flops.errors import Error, InputError, ModelError, SingleImageError, WorkerError, first_line

_SINGLE_IMAGE = "more than 1 value per channel"
_WITHOUT_A_GPU = ' Without a GPU, its cost can still be counted with `mode="capacity"`.'
# torch and its extensions tell these failures apart by a phrase of their message alone.
_ADVICE = {
    "not supported on CPU": _WITHOUT_A_GPU,
    "implementation for device cpu not found": f" This operator needs a GPU.{_WITHOUT_A_GPU}",
    "allocate memory": " This machine has too little memory for it. Use a smaller batch or size.",
    "through the graph a second time": " If it keeps state, it must detach that after each frame.",
    _SINGLE_IMAGE: " Its batch norm cannot train on one image: use `batch_size=2`.",
}
_OUR_INPUTS = (
    " d2flops made these inputs, and they may not suit {signature}. If it needs a certain size, "
    "pass `shape=`. Describe other arguments in `inputs=`, or pass the project's own `mapper=` or "
    "`loader=`."
)


def explain(error: BaseException) -> str:
    """Our own message as it is, and any other with its type and the user's line that raised it."""
    if isinstance(error, Error):
        return str(error)
    place = ""
    if "torch" in sys.modules:  # otherwise no model has run
        from d2flops.torch_utils.source_lines import failing_line

        line = failing_line(error)
        place = "" if line.file.startswith("<") else f" at {line}"  # as in "<frozen importlib>"
    if isinstance(error, SystemExit):
        return (
            f"The model's or the setup's code called sys.exit({error.code!r}){place}. "
            'Put what a script does under `if __name__ == "__main__":`.'
        )
    return f"{type(error).__name__}{place}: {first_line(error).rstrip('.')}."


@contextmanager
def blaming(what: str, advice: str = "") -> Iterator[None]:
    """Raise a foreign exception in the block as a `ModelError` that starts with `what`."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise ModelError(f"{what}: {explain(error)}{advice}") from error


def model_failure(error: Exception, sample: str, signature: str | None) -> ModelError:
    """The error for a model that raised on `sample`, with a `signature` if we made the inputs."""
    advice = "".join(text for phrase, text in _ADVICE.items() if phrase in str(error))
    advice = advice or (_OUR_INPUTS.format(signature=signature) if signature else "")
    kind = SingleImageError if _SINGLE_IMAGE in str(error) else ModelError
    return kind(f"The model failed on {sample}: {explain(error)}{advice}")


@contextmanager
def naming_row(row_name: str) -> Iterator[None]:
    """Start any error in the block with the name of a table's row, unless that is empty."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if not row_name or isinstance(error, WorkerError):
            raise
        is_the_models = isinstance(error, ModelError) or not isinstance(error, Error)
        kind = ModelError if is_the_models else InputError
        raise kind(f"{row_name}: {explain(error)}") from error
