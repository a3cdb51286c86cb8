"""Logging a hook's failure as a warning, since a hook must never stop training."""

import logging

from d2flops.errors import Error


def log_failure(logger: logging.Logger, what: str, error: Exception) -> None:
    """Logs `error`, with its traceback unless it is a d2flops error, whose message says it all."""
    traceback = None if isinstance(error, Error) else error
    logger.warning("%s; training goes on. %s", what, error, exc_info=traceback)
