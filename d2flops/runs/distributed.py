"""Sharing samples among processes, through `torch.distributed` on gloo."""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

from d2flops.errors import WorkerError, first_line

_MEETING_TIME = timedelta(minutes=10)
# A shard may take hours. A process that has died is noticed at once, by its closed socket.
_WAITING_TIME = timedelta(days=7)
_GRACE_SECONDS = 15


class Team:
    """The processes that share a dataset. This base class is one process alone."""

    rank, size, local_rank = 0, 1, 0

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, by rank. Raises if one has failed instead."""
        return [value]

    def call_off(self) -> None:
        """Ask the others to stop after their current sample."""

    def is_called_off(self) -> bool:
        return False

    def report_failure(self, message: str) -> None:
        """Tell the others of a failure, so that they do not wait in `gather` for ever."""


class _Distributed(Team):
    """Several processes, on one machine or many."""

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
                raise WorkerError(f"Rank {rank} failed: {failure}")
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
            raise WorkerError(f"Another process has died: {first_line(error)}") from error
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
        with suppress(WorkerError):
            self._exchange((message, None))


@dataclass(frozen=True)
class Cluster:
    """The processes that share one run. The default is this process alone."""

    processes_each: int = 1
    machines: int = 1
    machine_rank: int = 0
    #: Where the processes meet. On one machine, None picks a free port.
    url: str | None = None


#: Called in each process as `work(join)`, and returns an exit status. `join()` gives the team.
Work = Callable[[Callable[[], Team]], int]


def _free_local_url() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def _member(work: Work, cluster: Cluster, url: str, local_rank: int) -> None:
    if local_rank:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the first member tells the others to stop
    rank = cluster.machine_rank * cluster.processes_each + local_rank
    size = cluster.machines * cluster.processes_each
    sys.exit(work(partial(_Distributed, url, rank, size, local_rank)))


def launch(work: Work, cluster: Cluster) -> int:
    """Run `work` here, as torchrun's worker, or in this machine's share of the cluster."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        return work(partial(_Distributed, "env://", rank, size, local_rank))
    if cluster.processes_each * cluster.machines == 1:
        return work(Team)
    url = cluster.url or _free_local_url()
    threads = max(1, (os.cpu_count() or 1) // cluster.processes_each)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    spawn = multiprocessing.get_context("spawn")
    members = [
        spawn.Process(target=_member, args=(work, cluster, url, local_rank))
        for local_rank in range(cluster.processes_each)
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
