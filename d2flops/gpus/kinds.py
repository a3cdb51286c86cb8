"""Sorting kernels into the few kinds that have their own efficiencies."""

import enum
import math
import re
from typing import NamedTuple

from d2flops.gpus.kernels import Kernel


class Kind(enum.IntEnum):
    """What a kernel does, as far as its speed goes."""

    CONVOLUTION = 0
    #: A deformable one too.
    GROUPED_CONVOLUTION = 1
    #: It does not use the tensor cores.
    DEPTHWISE_CONVOLUTION = 2
    PRODUCT = 3
    ATTENTION = 4
    #: Batch norm, copies and element-wise work, on tensors that are laid out in order.
    ELEMENT_WISE = 5
    #: Softmax, sums and the norms that take their own statistics.
    REDUCTION = 6
    #: Pooling, resizing, indexing, joining, and work on strided tensors.
    SCATTERED = 7
    #: It is 1x1, so unlike the others it need not rearrange its input.
    POINTWISE_CONVOLUTION = 8


#: The names of the constants that hold each kind's efficiency in arithmetic, and in traffic.
EFFICIENCIES = {
    Kind.CONVOLUTION: ("convolution", "convolution_traffic"),
    Kind.GROUPED_CONVOLUTION: ("grouped", "convolution_traffic"),
    Kind.DEPTHWISE_CONVOLUTION: ("convolution", "traffic"),
    Kind.POINTWISE_CONVOLUTION: ("convolution", "traffic"),
    Kind.PRODUCT: ("product", "traffic"),
    Kind.ATTENTION: ("attention", "traffic"),
    Kind.ELEMENT_WISE: ("product", "traffic"),
    Kind.REDUCTION: ("product", "reduction_traffic"),
    Kind.SCATTERED: ("product", "scattered_traffic"),
}
_REDUCES = re.compile(
    r".*(softmax|(layer|group|vector)_norm).*|(mean|sum|a?max|a?min|arg\w+|var|std|any|all)(_mean)?"
)
_SCATTERS = re.compile(
    r"(?i)pool|sample|pad|roi|deform|index|gather|scatter|nonzero|embedding|2col|col2|shuffle"
    r"|^(cat|stack|roll)$"
)


class Arithmetic(NamedTuple):
    """A kernel's kind and, for a contraction, its sizes as a product of two matrices."""

    kind: Kind
    #: How many terms each output sums, and how many outputs share their inputs.
    depth: float = math.inf
    width: float = math.inf
    #: cuDNN adds a bias in a pass of its own, which moves this many elements.
    bias_elements: int = 0


def arithmetic_of(kernel: Kernel) -> Arithmetic:
    name, shapes = kernel.operator, kernel.shapes
    if name in ("convolution", "_convolution", "convolution_backward") and len(shapes) > 2:
        return _convolution(kernel)
    if kernel.macs and "attention" in name:
        return Arithmetic(Kind.ATTENTION)
    if kernel.macs and "deform" in name.lower():
        return Arithmetic(Kind.GROUPED_CONVOLUTION)
    if kernel.macs:
        output = shapes[-1] if shapes and shapes[-1] else (1,)
        return Arithmetic(Kind.PRODUCT, kernel.macs / (math.prod(output) or 1), output[-1] or 1)
    if _REDUCES.fullmatch(name):
        return Arithmetic(Kind.REDUCTION)
    is_scattered = _SCATTERS.search(name) or (kernel.is_strided and "batch_norm" not in name)
    return Arithmetic(Kind.SCATTERED if is_scattered else Kind.ELEMENT_WISE)


def _convolution(kernel: Kernel) -> Arithmetic:
    is_forward = kernel.operator != "convolution_backward"
    features, weight, *rest = kernel.shapes[0 if is_forward else 1 :]
    # A transposed one has its input's channels first.
    is_transposed = features[1] == weight[0] and is_forward and rest[-1][1] != weight[0]
    groups = 1 if is_transposed or features[1] % weight[1] else features[1] // weight[1]
    depth, width = math.prod(weight[1:]), weight[0]
    bias = 2 * math.prod(rest[-1]) if is_forward and len(rest) > 1 else 0
    if groups == 1:
        kind = Kind.POINTWISE_CONVOLUTION if depth == weight[1] else Kind.CONVOLUTION
        return Arithmetic(kind, depth, width, bias)
    if weight[1] == 1:
        return Arithmetic(Kind.DEPTHWISE_CONVOLUTION, depth, width, bias)
    return Arithmetic(Kind.GROUPED_CONVOLUTION, depth, width / groups, bias)
