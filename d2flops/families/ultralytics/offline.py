"""Keeping Ultralytics from probing the network, reporting usage and installing packages."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# It reads these once, as it is imported.
_ENVIRONMENT = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false"}


@contextmanager
def kept_offline() -> Iterator[None]:
    """For code that may import or call Ultralytics."""
    with ExitStack() as stack:
        for name, value in _ENVIRONMENT.items():
            stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        # The user may have imported it before, with its defaults.
        checks = sys.modules.get("ultralytics.utils.checks")
        if getattr(checks, "AUTOINSTALL", False):
            stack.callback(vars(checks).update, AUTOINSTALL=True)
            vars(checks).update(AUTOINSTALL=False)
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
