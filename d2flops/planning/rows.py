"""A row of a table or of a sweep: one model, with settings of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from d2flops.errors import Error, InputError, ModelError, WorkerError
from d2flops.planning.failures import explain
from d2flops.settings import Model, Settings

MOST_ROWS = 100


@dataclass(frozen=True)
class TableRow:
    """Its figures are those of its model, counted alone."""

    model: Model
    settings: Settings
    #: What an error calls it.
    place: str
    #: Its setup is the whole table's, which leaves a baseline's defaults alone.
    shares_its_setup: bool = False


@contextmanager
def naming_row(place: str) -> Iterator[None]:
    """Say where an error arose. A model that is no row has no place."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if not place or isinstance(error, WorkerError):
            raise
        is_the_models = isinstance(error, ModelError) or not isinstance(error, Error)
        raise (ModelError if is_the_models else InputError)(f"{place}: {explain(error)}") from error
