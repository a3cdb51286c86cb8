"""How long each step of a run takes, when a host launches kernels and a GPU works them off.

The host runs ahead of the GPU until it must wait. A kernel starts once it has been launched and
the one before has ended, so the slower of the two sets the pace. It takes the longer of its
arithmetic and its traffic. The constants are a card's, and `kinds.py` names the efficiencies:

- `depth` and `width`: a contraction that is this shallow, or this narrow, takes twice as long.
- `kernel_us`: what every kernel adds on the GPU.
- `launch_us`: the host's time for a kernel or a wait, with the Python around it.
- `view_us`: the host's time for a view, or for an operator on its own tensors.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from d2flops.gpus.cards import Card
from d2flops.gpus.kernels import Kernel, Launches, Wait
from d2flops.gpus.kinds import EFFICIENCIES, Kind, arithmetic_of

HOST_CONSTANTS = ("launch_us", "view_us")
_NO_KERNEL = Kernel("", "", macs=0, bytes_moved=0, serial_steps=0)
# A copy between the GPU and the host's ordinary memory reaches about this, on any card.
_BYTES_COPIED_PER_MS = 1e7


@dataclass(frozen=True)
class Work:
    """The steps of one or more runs, as arrays with an element for each."""

    kind: np.ndarray
    flops: np.ndarray
    bytes_moved: np.ndarray
    bias_bytes: np.ndarray
    depth: np.ndarray
    width: np.ndarray
    is_half: np.ndarray
    serial_steps: np.ndarray
    bytes_copied: np.ndarray
    #: What the host does for this step: launches or waits, and views.
    launches: np.ndarray
    views: np.ndarray
    is_wait: np.ndarray
    starts_a_run: np.ndarray

    @classmethod
    def of(cls, runs: Sequence[Launches]) -> "Work":
        rows = [_row(step, not n) for run in runs for n, step in enumerate(run.steps)]
        columns = np.array(rows, float).reshape(-1, len(fields(cls))).T.copy()
        work = cls(*columns)
        flags = {name: vars(work)[name] > 0 for name in ("is_half", "is_wait", "starts_a_run")}
        return replace(work, kind=work.kind.astype(int), **flags)

    @classmethod
    def joined(cls, works: Sequence["Work"]) -> "Work":
        return cls(*(np.concatenate([vars(one)[f.name] for one in works]) for f in fields(cls)))

    def scaled(self, factors: np.ndarray) -> "Work":
        """The same steps, each with its arithmetic and traffic times its factor."""
        names = ("flops", "bytes_moved", "bias_bytes")
        return replace(self, **{name: vars(self)[name] * factors for name in names})

    def without(self, steps: np.ndarray) -> "Work":
        """What is left if the steps that are marked true cost nothing."""
        launches, is_wait = self.launches * ~steps, self.is_wait & ~steps
        serial_steps = self.serial_steps * ~steps
        left = self.scaled(~steps)
        return replace(left, launches=launches, is_wait=is_wait, serial_steps=serial_steps)

    def in_half_precision(self) -> "Work":
        """About what autocast would make of it. It casts a contraction's weight in a kernel."""
        halved = self.scaled(np.where(self.is_half, 1, 0.5))
        launches = self.launches + (self.flops > 0)
        return replace(halved, flops=self.flops, is_half=self.flops > 0, launches=launches)


def _row(step: Kernel | Wait, is_first: bool) -> tuple[float, ...]:
    kernel = step if isinstance(step, Kernel) else _NO_KERNEL
    kind, depth, width, bias = arithmetic_of(kernel)
    sizes = 2 * kernel.macs, kernel.bytes_moved, bias * (2 if kernel.is_half else 4), depth, width
    copied = step.bytes_copied if isinstance(step, Wait) else 0
    host = 1, kernel.host_operators, kernel is _NO_KERNEL
    return kind, *sizes, kernel.is_half, kernel.serial_steps, copied, *host, is_first


def times_of(work: Work, card: Card, constants: Mapping[str, float]) -> np.ndarray:
    """The milliseconds that each step adds, in three rows: arithmetic, memory and launches."""
    by_kind = np.array([[constants[name] for name in EFFICIENCIES[kind]] for kind in Kind]).T
    poor_fit = 1 + constants["depth"] / work.depth + constants["width"] / work.width
    arithmetic = work.flops * poor_fit / (1e9 * _peaks(work, card) * by_kind[0][work.kind])
    bytes_per_ms = 1e6 * card.gb_per_second
    traffic = work.bytes_moved / (bytes_per_ms * by_kind[1][work.kind])
    times = np.empty((3, len(traffic)))
    times[0] = arithmetic * (arithmetic > traffic)
    times[1] = traffic * (arithmetic <= traffic)
    times[1] += work.bias_bytes / (bytes_per_ms * constants["traffic"])
    times[1] += work.bytes_copied / _BYTES_COPIED_PER_MS
    times[2] = work.serial_steps * constants["kernel_us"] / 1000
    host = (work.launches * constants["launch_us"] + work.views * constants["view_us"]) / 1000
    restarts = work.starts_a_run | np.roll(work.is_wait, 1)
    times[2] += _idle_times(host, times.sum(axis=0), restarts)
    return times


def _peaks(work: Work, card: Card) -> np.ndarray:
    """Each step's peak in TFLOPS. By default torch uses TF32 in convolutions, and nowhere else."""
    in_fp32, in_half = np.full(len(Kind), card.fp32_tflops), np.full(len(Kind), card.half_tflops)
    convolutions = [Kind.CONVOLUTION, Kind.POINTWISE_CONVOLUTION, Kind.GROUPED_CONVOLUTION]
    in_fp32[convolutions] = card.tf32_tflops or card.fp32_tflops
    in_half[Kind.DEPTHWISE_CONVOLUTION] = card.fp32_tflops
    return np.where(work.is_half, in_half[work.kind], in_fp32[work.kind])


def _idle_times(host: np.ndarray, busy: np.ndarray, restarts: np.ndarray) -> np.ndarray:
    """How long the GPU stands idle before each step. Where they restart, neither side is ahead."""
    # How far the host's launch is behind the end of the GPU's earlier work, were it never idle.
    lag = np.cumsum(host - busy) + busy
    stretch = np.cumsum(restarts) - 1
    lag -= (lag - host)[restarts][stretch]
    # The idle time so far is the greatest lag so far. The offset keeps the stretches apart.
    offset = stretch * (host.sum() + 1)
    so_far = np.maximum.accumulate(np.maximum(lag, 0) + offset) - offset
    return np.where(restarts, so_far, np.diff(so_far, prepend=0))
