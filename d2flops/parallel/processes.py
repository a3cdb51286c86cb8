"""If a process is killed, nothing else would tell the processes that it started to stop."""

import multiprocessing
import os
import signal
import threading


def end_with_parent() -> None:
    """Call it in a process that `multiprocessing` has started."""
    threading.Thread(target=_wait_and_end, daemon=True).start()


def _wait_and_end() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))  # Windows has no SIGKILL
