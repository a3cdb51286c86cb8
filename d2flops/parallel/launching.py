"""Starting this machine's ranks, as detectron2's `launch` does, and ending them together."""

import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from d2flops.errors import WorkerError
from d2flops.parallel.distributed import DistributedWorld, World
from d2flops.parallel.processes import end_with_parent

INTERRUPTED = 130
# What stands for a process's exit status until it has one.
_STARTING, _WORKING = -1, -2
_POLL_SECONDS = 0.1
# Once one process has failed, the others get this long to hear of it and say so.
_GRACE_SECONDS = 15
# Two Ctrl-Cs closer than this are one, which a wrapper script has passed on.
_DOUBLE_SECONDS = 1


class Cluster(NamedTuple):
    """The ranks that share one command, in detectron2's terms. By default, this process alone."""

    #: The processes on each machine, with or without a GPU.
    num_gpus: int = 1
    num_machines: int = 1
    machine_rank: int = 0
    #: Where the processes meet. On one machine, "auto" picks a free port.
    dist_url: str = "auto"

    @property
    def size(self) -> int:
        """The processes on all machines together."""
        return self.num_gpus * self.num_machines


#: Called in each process as `work(join)`, and returns an exit status. `join()` gives its world.
Work = Callable[[Callable[[], World]], int]


def _free_local_url() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def launch(work: Work, cluster: Cluster) -> int:
    """Run `work` here, as torchrun's worker, or in this machine's share of the cluster."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        return work(partial(DistributedWorld, "env://", rank, size, local_rank))
    if cluster.size == 1:
        return work(World)
    url = _free_local_url() if cluster.dist_url == "auto" else cluster.dist_url
    threads = max(1, (os.cpu_count() or 1) // cluster.num_gpus)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    spawn = multiprocessing.get_context("spawn")
    # A process that ends without writing its status here has died, whatever its exit code.
    statuses = spawn.RawArray("i", [_STARTING] * cluster.num_gpus)
    processes = [
        spawn.Process(target=_run_rank, args=(work, cluster, url, local_rank, statuses))
        for local_rank in range(cluster.num_gpus)
    ]
    presses: list[float] = []
    # The processes inherit this, so Ctrl-C cannot end one that is still starting.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        for process in processes:
            process.start()
        signal.signal(signal.SIGINT, lambda *_: presses.append(time.monotonic()))
        return _supervise(processes, statuses, presses)
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()
        signal.signal(signal.SIGINT, handler)


def _run_rank(work: Work, cluster: Cluster, url: str, local_rank: int, statuses: Any) -> None:
    end_with_parent()
    if sys.platform != "win32":
        os.setpgid(0, 0)  # out of the terminal's reach, even if a library resets our handlers
    rank = cluster.machine_rank * cluster.num_gpus + local_rank
    try:
        if local_rank == 0:  # it tells the others to stop
            signal.signal(signal.SIGINT, _interrupt_once)
        statuses[local_rank] = _WORKING
        statuses[local_rank] = work(partial(DistributedWorld, url, rank, cluster.size, local_rank))
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    except KeyboardInterrupt:
        statuses[local_rank] = INTERRUPTED


def _interrupt_once(number: int, frame: Any) -> None:
    """Take one SIGINT only. A scheduler may send it twice, and the second would lose the report."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def _supervise(processes: list[Any], statuses: Any, presses: list[float]) -> int:
    """Wait for the ranks, and return the exit status. `presses` gets the time of each Ctrl-C."""
    deadline, passed_on = None, False
    while True:
        ended = [rank for rank, process in enumerate(processes) if not process.is_alive()]
        for rank in ended:
            if statuses[rank] in (_STARTING, _WORKING):
                raise _died(rank, processes[rank].exitcode)
        failures = [statuses[rank] for rank in ended if statuses[rank]]
        if failures and deadline is None:
            deadline = time.monotonic() + _GRACE_SECONDS
        if len(ended) == len(processes) or (0 in ended and statuses[0] == INTERRUPTED):
            return next(iter(failures), 0)
        if deadline and time.monotonic() > deadline and failures[0] != INTERRUPTED:
            return failures[0]
        if presses and presses[-1] - presses[0] > _DOUBLE_SECONDS:
            return INTERRUPTED
        if presses and statuses[0] == _WORKING and not passed_on:
            os.kill(processes[0].pid, signal.SIGINT)
            passed_on = True
        time.sleep(_POLL_SECONDS)


def _died(local_rank: int, exit_code: int) -> WorkerError:
    cause = f"it ended with status {exit_code} in the middle of its work"
    if exit_code < 0:
        cause = f"it was killed by {signal.Signals(-exit_code).name}, perhaps for lack of memory"
    return WorkerError(f"Process {local_rank} of this machine has died: {cause}.")
