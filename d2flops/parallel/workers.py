"""Sharing jobs among this machine's cores, with a process pool.

Capacity mode's work is all Python, so threads would not help. The pool forks, because a new
process would have to import torch and build the model again.
"""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch

from d2flops.errors import WorkerError
from d2flops.parallel.processes import end_with_parent

Job = TypeVar("Job")
Result = TypeVar("Result")

_LEAST_JOBS_EACH = 6
_MOST_WORKERS = 8

# In a worker, this does the job of a given number. It holds the model, so it is never pickled.
_work: Callable[[int], Any]
_is_working = _should_stop = False


def can_fork() -> bool:
    """Whether forking is safe: on Linux, before CUDA has started, and not in a daemon process."""
    is_a_daemon = multiprocessing.current_process().daemon
    return sys.platform == "linux" and not (is_a_daemon or torch.cuda.is_initialized())


def can_fork_for_training() -> bool:
    """Whether a fork can run a backward pass. It cannot once autograd has started its threads."""
    with results_from_workers(lambda _: _can_run_backward(), [None], workers=1) as answers:
        return next(answers)


def _can_run_backward() -> bool:
    try:
        with torch.enable_grad():
            torch.ones((), requires_grad=True).backward()
    except RuntimeError:
        return False
    return True


def workers_worth_starting(jobs: int) -> int:
    return max(1, min(len(os.sched_getaffinity(0)), jobs // _LEAST_JOBS_EACH, _MOST_WORKERS))


@contextmanager
def results_from_workers(
    work: Callable[[Job], Result], jobs: Sequence[Job], workers: int
) -> Iterator[Iterator[Result]]:
    """Yield `work(job)` for each job, in order. Leaving the block drops the unfinished ones."""
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("fork"), _start, (lambda n: work(jobs[n]),)
    )
    others, ours = set(multiprocessing.active_children()), set()
    try:
        results = pool.map(_do, range(len(jobs)))
        ours = set(multiprocessing.active_children()) - others
        yield results
    except BrokenProcessPool as error:
        raise WorkerError(
            "A counting process has died, perhaps for lack of memory. Try `workers=1`."
        ) from error
    except BaseException:
        # Killing a worker that is sending its result would leave the pool waiting for the rest.
        for worker in ours.intersection(multiprocessing.active_children()):
            os.kill(cast(int, worker.pid), signal.SIGUSR1)
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _start(work: Callable[[int], Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    signal.signal(signal.SIGUSR1, _stop)
    torch.set_num_threads(1)  # the parent's OpenMP threads did not survive the fork
    end_with_parent()


def _stop(*_: Any) -> None:
    global _should_stop
    _should_stop = True
    if _is_working:
        raise KeyboardInterrupt


def _do(number: int) -> Any:
    global _is_working
    try:
        _is_working = True
        return None if _should_stop else _work(number)
    finally:
        _is_working = False
