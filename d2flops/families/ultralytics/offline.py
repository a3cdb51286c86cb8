"""Keeping Ultralytics from probing the network, reporting usage and installing packages."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any


@contextmanager
def kept_offline() -> Iterator[None]:
    """For code that may import or call Ultralytics."""
    with ExitStack() as stack:
        # It reads these as it is imported. Only recent versions take "1" for "true".
        stack.enter_context(environment_with(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false"))
        if "ultralytics" not in sys.modules:
            stack.callback(setattr, socket, "create_connection", socket.create_connection)
            socket.create_connection = partial(_unless_probing, socket.create_connection)
        # The user may have imported it before, with its defaults.
        checks = sys.modules.get("ultralytics.utils.checks")
        if getattr(checks, "AUTOINSTALL", False):
            stack.callback(vars(checks).update, AUTOINSTALL=True)
            vars(checks).update(AUTOINSTALL=False)
        yield


@contextmanager
def environment_with(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables.keys() & os.environ.keys()}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _unless_probing(connect: Any, *args: Any, **kwargs: Any) -> socket.socket:
    """Versions before 8.2, of which there are many forks, have no switch for their probe."""
    if sys._getframe(1).f_globals.get("__name__") == "ultralytics.utils":
        raise OSError("d2flops keeps Ultralytics offline")
    return connect(*args, **kwargs)
