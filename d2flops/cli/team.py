"""Sharing samples among processes, through `torch.distributed` on gloo."""

import argparse
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from d2flops.errors import Error, InputError, first_line

_MEETING_TIME = timedelta(minutes=10)
# A shard may take hours. A process that has died is noticed at once, by its closed socket.
_WAITING_TIME = timedelta(days=7)
_GRACE_SECONDS = 15


class TeamError(Error):
    """Another process failed."""


class Team:
    """One process alone. `_Distributed` is several."""

    rank, size, local_rank = 0, 1, 0

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, by rank. Raises if one has failed instead."""
        return [value]

    def call_off(self) -> None:
        """Ask the others to stop after their current sample."""

    def is_called_off(self) -> bool:
        return False

    def report_failure(self, message: str) -> None:
        """Take part in the `gather` that the others are heading for."""


class _Distributed(Team):
    def __init__(self, url: str, rank: int, size: int, local_rank: int) -> None:
        import torch.distributed as dist

        self.rank, self.size, self.local_rank = rank, size, local_rank
        store, _, _ = next(dist.rendezvous(url, rank, size, timeout=_MEETING_TIME))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"d2flops/{attempt}", store)
        # Not the default group, so that models and data loaders behave as in one process.
        self._group: Any = dist.ProcessGroupGloo(self._store, rank, size, _WAITING_TIME)

    def gather(self, value: Any) -> list[Any]:
        results = self._exchange((None, value))
        for rank, (failure, _) in enumerate(results):
            if failure is not None:
                raise TeamError(f"Rank {rank} failed: {failure}")
        return [value for _, value in results]

    def _exchange(self, message: Any) -> list[Any]:
        import torch

        def from_all(tensor: torch.Tensor) -> list[torch.Tensor]:
            received = [torch.empty_like(tensor) for _ in range(self.size)]
            self._group.allgather([received], [tensor]).wait()
            return received

        content = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        try:
            longest = int(max(from_all(torch.tensor([len(content)]))))
            padded = from_all(torch.nn.functional.pad(content, (0, longest - len(content))))
        except RuntimeError as error:
            raise TeamError(f"Another process has died: {first_line(error)}") from error
        return [pickle.loads(tensor.numpy().tobytes()) for tensor in padded]

    def call_off(self) -> None:
        with suppress(RuntimeError):
            self._store.set("off", "")

    def is_called_off(self) -> bool:
        try:
            return self._store.check(["off"])
        except RuntimeError:
            return True

    def report_failure(self, message: str) -> None:
        self.call_off()
        with suppress(TeamError):
            self._exchange((message, None))


def _meeting_point(arguments: argparse.Namespace) -> str:
    if arguments.machine_rank >= arguments.num_machines:
        raise InputError("--machine-rank counts from 0, so it must be below --num-machines.")
    if arguments.dist_url != "auto":
        return str(arguments.dist_url)
    if arguments.num_machines > 1:
        raise InputError("Several machines need --dist-url tcp://HOST:PORT, naming machine 0.")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


#: Called as `work(arguments, join)`, and returns an exit status. `join()` gives the team.
Work = Callable[[argparse.Namespace, Callable[[], Team]], int]


def _member(work: Work, arguments: argparse.Namespace, url: str, local_rank: int) -> None:
    if local_rank:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the first member calls us off
    rank = arguments.machine_rank * arguments.num_gpus + local_rank
    size = arguments.num_machines * arguments.num_gpus
    sys.exit(work(arguments, partial(_Distributed, url, rank, size, local_rank)))


def launch(work: Work, arguments: argparse.Namespace) -> int:
    """Run `work` here, as torchrun's worker, or in the processes that the flags ask for."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        return work(arguments, partial(_Distributed, "env://", rank, size, local_rank))
    if arguments.num_gpus * arguments.num_machines == 1:
        return work(arguments, Team)
    url = _meeting_point(arguments)
    os.environ.setdefault(
        "OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // arguments.num_gpus))
    )
    spawn = multiprocessing.get_context("spawn")
    members = [
        spawn.Process(target=_member, args=(work, arguments, url, r))
        for r in range(arguments.num_gpus)
    ]
    for member in members:
        member.start()
    return _supervise(members)


def _supervise(members: list[Any]) -> int:
    """Wait for them all. Once one has failed, the rest get a short time to report it."""
    deadline = None
    try:
        while running := [member for member in members if member.is_alive()]:
            if deadline is None and any(member.exitcode for member in members):
                deadline = time.monotonic() + _GRACE_SECONDS
            if deadline is not None and time.monotonic() > deadline:
                break
            try:
                running[0].join(timeout=0.2)
            except KeyboardInterrupt:
                os.kill(running[0].pid, signal.SIGINT)
    finally:
        for member in members:
            member.kill()
    statuses = [member.exitcode for member in members]
    return next(
        (2 if status is None or status < 0 else status for status in statuses if status != 0), 0
    )
