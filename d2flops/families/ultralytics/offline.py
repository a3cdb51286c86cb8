"""Keeping Ultralytics from probing the network, reporting usage and installing packages."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from unittest.mock import patch


@contextmanager
def kept_offline() -> Iterator[None]:
    """Turn off Ultralytics' uses of the network, around code that may import or call it."""
    # It reads the variables as it is imported, and only recent versions take "1" for "true".
    with environment_with(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false"):
        checks = sys.modules.get("ultralytics.utils.checks")  # the user may have imported it before
        installs = getattr(checks, "AUTOINSTALL", False)
        with patch.object(checks, "AUTOINSTALL", False) if installs else nullcontext():
            yield


@contextmanager
def environment_with(**variables: str) -> Iterator[None]:
    """Set these variables for the block. Unlike `patch.dict`, keep any others that it sets."""
    before = {name: os.environ[name] for name in variables.keys() & os.environ.keys()}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
