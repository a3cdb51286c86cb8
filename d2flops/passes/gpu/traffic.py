"""How many bytes an operator reads and writes, and whether the host must wait for it."""

import math
import re
from collections.abc import Callable

from torch import Tensor

from d2flops.recording.calls import KernelCall
from d2flops.torch_utils.objects import is_plain
from d2flops.torch_utils.operators import MASK_TYPES, flat_tensors

# These do not read what they overwrite.
_OVERWRITES = re.compile(r"aten::(copy|fill|zero|uniform|normal|bernoulli|random)_")
# These read no more elements of their first operand than they return.
_GATHERS = re.compile(r"aten::(index|index_select|gather|take|embedding|masked_select)")
# These interpolate each result from this many elements of their first operand.
_SAMPLES, _TAPS = re.compile(r"(?i)grid_sampler_2d$|roi_?align(_?rotated)?(function)?$"), 4
# These check their result on the host.
_SOLVERS = re.compile(r"aten::_?linalg_(check_errors|svd|eigh?)")
# These change no more elements of their first operand than the largest other one holds.
_SCATTERS = re.compile(r"aten::(index_(put|add|copy)|scatter(_add|_reduce)?|put)_")
_INDEXING = ("aten::index", "aten::index_put", "aten::index_put_")


def bytes_of(tensor: Tensor) -> int:
    """Its elements' bytes. Those that broadcasting repeats count once."""
    if not is_plain(tensor):
        return tensor.numel() * tensor.element_size()
    sizes = (size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return math.prod(sizes) * tensor.element_size() if tensor.numel() else 0


def bytes_of_a_call(name: str, operands: list[Tensor], results: list[Tensor]) -> int:
    """For an extension too, of which nothing is known but its name and its tensors."""
    read, written = list(map(bytes_of, operands)), sum(map(bytes_of, results))
    if _GATHERS.fullmatch(name):
        read[0] = min(read[0], written)
    elif _SAMPLES.search(name) and read:
        read[0] = min(read[0], _TAPS * written)
    return sum(read) + written


def bytes_moved(kernel: KernelCall, results: list[Tensor]) -> int:
    """Each operand is read once, and each result written once."""
    operator, operands = kernel.operator, kernel.tensors
    results = results or kernel.written()
    is_batch_norm_in_eval = operator.name == "aten::native_batch_norm" and not kernel.args[5]
    if is_batch_norm_in_eval or operator.name.endswith(("_attention", "_attention_for_cpu")):
        results = results[:1]  # the others serve a backward pass, and vary with the device
    if operator.allocates:
        return sum(map(bytes_of, results))
    if operator.has_out_arguments:
        return sum(map(bytes_of, operands))
    if _SCATTERS.fullmatch(operator.name):
        target, *given = operands
        changed = max((one.numel() for one in given), default=0) * target.element_size()
        return sum(map(bytes_of, given)) + min(bytes_of(target), changed)
    is_overwritten = bool(_OVERWRITES.fullmatch(operator.name))
    return bytes_of_a_call(operator.name, operands[is_overwritten:], results)


def makes_the_host_wait(kernel: KernelCall, is_on_gpu: Callable[[Tensor], bool]) -> bool:
    """Whether the host needs a value or a length from it, or must copy an operand to the GPU."""
    operator, args = kernel.operator, kernel.args
    if operator.name in _INDEXING:
        indices = flat_tensors(args[1])
        if any(index.ndim and not is_on_gpu(index) for index in indices):
            return True
        # torch turns `x[mask] = number` into `masked_fill_`.
        is_a_fill = len(args) > 2 and len(indices) == 1 and not is_on_gpu(args[2])
        return any(index.dtype in MASK_TYPES for index in indices) and not is_a_fill
    if operator.name == "aten::copy_":
        return args[1].ndim > 0 and is_on_gpu(args[0]) != is_on_gpu(args[1])
    if _SOLVERS.fullmatch(operator.name):
        return True
    return operator.decides and kernel.kwargs.get("output_size") is None
