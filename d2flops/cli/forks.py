"""Sharing capacity mode's sizes among this machine's cores.

Its work is all Python, so threads would not help, and a new process would import torch again.
"""

import mmap
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from typing import Any

from d2flops.cli.failures import explain
from d2flops.cli.team import Team, TeamError

_LEAST_SIZES_EACH = 12
_MOST_PROCESSES = 8


def processes_for(sizes: int) -> int:
    if sys.platform != "linux":  # elsewhere a fork of torch is not safe
        return 1
    return max(1, min(len(os.sched_getaffinity(0)), sizes // _LEAST_SIZES_EACH, _MOST_PROCESSES))


class _Forks(Team):
    def __init__(self, size: int) -> None:
        self.size = size
        self.pipes: list[Any] = []
        self._called_off = mmap.mmap(-1, 1)

    def gather(self, value: Any) -> list[Any]:
        """Only the first process gets the others' values; they end soon after."""
        if self.rank:
            self.pipes[0].send((None, value))
            return [value]
        try:
            results = [pipe.recv() for pipe in self.pipes]
        except EOFError as error:
            raise TeamError("A counting process has died, perhaps for lack of memory.") from error
        if failure := next((failure for failure, _ in results if failure), None):
            raise TeamError(failure)
        return [value, *(value for _, value in results)]

    def call_off(self) -> None:
        self._called_off[0] = 1

    def is_called_off(self) -> bool:
        return bool(self._called_off[0])


@contextmanager
def forked(size: int) -> Iterator[Team]:
    """Run the block in `size` processes. Only this one goes on past it."""
    team, children = _Forks(size), []
    try:
        for rank in range(1, size):
            receiver, sender = Pipe(duplex=False)
            if child := os.fork():
                sender.close()
                children.append(child)
                team.pipes.append(receiver)
                continue
            try:
                signal.signal(signal.SIGINT, signal.SIG_IGN)  # the first process calls us off
                team.rank, team.pipes = rank, [sender]
                yield team
            except Exception as error:
                team.call_off()
                sender.send((explain(error), None))
            finally:
                os._exit(0)
        yield team
    finally:
        for child in children:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
