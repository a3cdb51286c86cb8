"""Keeping a config, and the constructors of its model, from downloading files."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn
from unittest.mock import patch

from d2flops.errors import InputError


def _refuse(handler: Any, url: str, **_: Any) -> NoReturn:
    raise InputError(
        f"The config needs {url}, and nothing is downloaded without `pretrained=True`. Pass that, "
        "or fetch the file and name your copy."
    )


def downloads_allowed(are_allowed: bool) -> AbstractContextManager[Any]:
    """A context in which detectron2 opens a URL only if that is allowed."""
    from iopath.common.file_io import HTTPURLHandler

    return (
        nullcontext() if are_allowed else patch.object(HTTPURLHandler, "_get_local_path", _refuse)
    )
