"""Working out the cost of a ResNet that pads no image, for any size, from two tiny runs.

A layer at stride s does the same work at each of ceil(H / s) x ceil(W / s) positions. A 1x1 image
has one position at every stride, which gives that work. A second image gives the stride.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext

from torch import nn

from d2flops.anatomy import Anatomy
from d2flops.costs import Cost, CountedOp
from d2flops.data.dataset import Size
from d2flops.guard.model_guard import guarded
from d2flops.recording.recorder import Recorder
from d2flops.torch_utils.call import Call

LAST_STRIDE = 32


class FineStrides:
    """A model's counted operators at strides below the last. `call_at` makes inputs of a size.

    Use it only for a model that is known to be such a network. For each size at the last stride,
    the count checks these operators against a full run, and does without them if they are wrong.
    """

    def __init__(self, model: nn.Module, call_at: Callable[[Size], Call]) -> None:
        with guarded(model, training=False) as guard:
            recorder = Recorder(guard, False, Anatomy(), nullcontext)
            runs = [recorder.record(call_at((side, side))) for side in (1, LAST_STRIDE)]
        smallest, square = ([event for event in run if type(event) is CountedOp] for run in runs)
        #: Each operator as it is for one position, with its stride.
        self._for_one_position = [
            (one, LAST_STRIDE / math.sqrt(_work(many) / _work(one)))
            for one, many in zip(smallest, square, strict=True)
            if one != many
        ]

    def counted_ops(self, size: Size) -> tuple[CountedOp, ...]:
        return tuple(
            _repeated(op, math.ceil(size[0] / stride) * math.ceil(size[1] / stride))
            for op, stride in self._for_one_position
        )


def _work(op: CountedOp) -> int:
    return op.cost.macs + op.cost.other


def _repeated(op: CountedOp, times: int) -> CountedOp:
    operator, *amounts = op.cost
    return CountedOp(op.module, Cost(operator, *(times * amount for amount in amounts)))
