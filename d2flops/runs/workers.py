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
from typing import Any, TypeVar

import torch

from d2flops.errors import WorkerError
from d2flops.runs.orphans import end_with_parent

Job = TypeVar("Job")
Result = TypeVar("Result")

_LEAST_JOBS_EACH = 6
_MOST_WORKERS = 8

# In a worker: does the job with a given number. It holds the model, so it is never pickled.
_work: Callable[[int], Any]


def can_fork() -> bool:
    """Off Linux a fork of torch is not safe, nor once CUDA has started. A daemon may not fork."""
    is_a_daemon = multiprocessing.current_process().daemon
    return sys.platform == "linux" and not (is_a_daemon or torch.cuda.is_initialized())


def can_fork_for_training() -> bool:
    """Not once autograd has started threads for an accelerator, which shows only by trying."""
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
    """Gives `work(job)` for each job, in order. Leaving the block drops the jobs not yet begun."""
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("fork"), _start, (lambda at: work(jobs[at]),)
    )
    try:
        yield pool.map(_do, range(len(jobs)))
    except BrokenProcessPool as error:
        raise WorkerError(
            "A counting process has died, perhaps for lack of memory. Try `workers=1`."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start(work: Callable[[int], Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    torch.set_num_threads(1)  # the parent's OpenMP threads did not survive the fork
    end_with_parent()


def _do(number: int) -> Any:
    return _work(number)
