"""A hook never stops training. It logs what went wrong."""

import logging

from d2flops.errors import Error


def log_failure(logger: logging.Logger, what: str, error: Exception) -> None:
    """Our own errors say all that there is to know. Any other comes with its traceback."""
    traceback = None if isinstance(error, Error) else error
    logger.warning("%s; training goes on. %s", what, error, exc_info=traceback)
