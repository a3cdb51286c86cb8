"""Keeping transformers to the files that are already on this machine."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def hub_closed() -> Iterator[None]:
    """Meanwhile a file that is not in the cache raises an `OSError`."""
    from huggingface_hub import constants

    with ExitStack() as stack:
        # Older versions read the flag once, for a session that they keep, and would stay closed.
        if hasattr(constants, "is_offline_mode"):
            stack.callback(setattr, constants, "HF_HUB_OFFLINE", constants.HF_HUB_OFFLINE)
            constants.HF_HUB_OFFLINE = True
        hub = sys.modules.get("transformers.utils.hub")
        if hub is not None and hasattr(hub, "_is_offline_mode"):  # transformers 4's own copy
            stack.callback(setattr, hub, "_is_offline_mode", hub._is_offline_mode)
            vars(hub)["_is_offline_mode"] = True
        yield
