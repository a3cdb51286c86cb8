"""The work of an unpadded ResNet, for any size, from two tiny runs.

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
    """A model's charges at strides below the last. `call_at` gives its inputs for a size.

    It is for a family that knows the model to be such a network. The count compares these charges
    with a full run for each size at the last stride, and does without them if they are wrong.
    """

    def __init__(self, model: nn.Module, call_at: Callable[[Size], Call]) -> None:
        with guarded(model, training=False) as guard:
            recorder = Recorder(guard, False, Anatomy(), nullcontext)
            smallest, square = (
                [
                    entry
                    for entry in recorder.record(call_at((side, side)))
                    if type(entry) is CountedOp
                ]
                for side in (1, LAST_STRIDE)
            )
        self._for_one_position = [
            (one, LAST_STRIDE / math.sqrt(_work(many) / _work(one)))
            for one, many in zip(smallest, square, strict=True)
            if one != many
        ]

    def charges(self, size: Size) -> tuple[CountedOp, ...]:
        return tuple(
            _repeated(charge, math.ceil(size[0] / stride) * math.ceil(size[1] / stride))
            for charge, stride in self._for_one_position
        )


def _work(charge: CountedOp) -> int:
    return charge.cost.macs + charge.cost.other


def _repeated(charge: CountedOp, times: int) -> CountedOp:
    operator, *amounts = charge.cost
    return CountedOp(charge.module, Cost(operator, *(times * amount for amount in amounts)))
