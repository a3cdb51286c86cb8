"""Sharing samples among processes, through `torch.distributed` on gloo."""

import os
import pickle
from contextlib import suppress
from datetime import timedelta
from typing import Any

from d2flops.errors import WorkerError, first_line

_MEETING_TIME = timedelta(minutes=10)
# One rank's samples may take hours. A rank that has died is noticed at once, by its closed socket.
_WAITING_TIME = timedelta(days=7)


class World:
    """The ranks that share a dataset, as in torch's `world_size`. This class is a single rank."""

    rank, size, local_rank = 0, 1, 0

    def gather(self, value: Any) -> list[Any]:
        """Send `value`, and return every rank's in order. Raises if a rank has aborted instead."""
        return [value]

    def ask_to_stop(self) -> None:
        """Ask the others to stop after their current sample."""

    def should_stop(self) -> bool:
        return False

    def abort(self, error: BaseException) -> None:
        """Have the others raise `error` in their next `gather`, so that none waits for ever."""


class DistributedWorld(World):
    """Several ranks, on one machine or many, which meet at `url`."""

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
        for error, _ in results:
            if error is not None:
                raise error
        return [value for _, value in results]

    def _exchange(self, message: Any) -> list[Any]:
        """All-gather any object that can be pickled."""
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

    def ask_to_stop(self) -> None:
        with suppress(RuntimeError):
            self._store.set("stop", "")

    def should_stop(self) -> bool:
        try:
            return self._store.check(["stop"])
        except RuntimeError:
            return True

    def abort(self, error: BaseException) -> None:
        self.ask_to_stop()
        with suppress(WorkerError):
            self._exchange((error, None))
