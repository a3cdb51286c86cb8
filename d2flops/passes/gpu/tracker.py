"""A tracker that also lists the kernels that a run would launch on a GPU, and its waits."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from d2flops.costs import Cost, Formula
from d2flops.errors import InputError
from d2flops.gpus.kernels import Kernel, Launches, Wait
from d2flops.passes.gpu.placement import Placement
from d2flops.passes.gpu.traffic import bytes_moved, bytes_of_a_call, makes_the_host_wait
from d2flops.passes.memory.tracker import MemoryTracker
from d2flops.recording.calls import KernelCall
from d2flops.recording.taint.table import StorageTable
from d2flops.torch_utils import private
from d2flops.torch_utils.call import Call
from d2flops.torch_utils.objects import is_plain, tensors_in
from d2flops.torch_utils.operators import (
    Operator,
    flat_tensors,
    is_named_like_nms,
    operator_of,
    price,
)
from d2flops.torch_utils.source_lines import running_line

_RECURRENT = ("aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu")
# These only hand a value to Python, or change what a tensor refers to.
_NO_KERNEL = (
    "aten::_local_scalar_dense",
    "aten::resize_",
    "aten::set_",
    "aten::_linalg_check_errors",
)


class KernelTracker(MemoryTracker):
    """Logs one `Launches` event at the end of the run. Its base keeps a large batch affordable."""

    def __init__(self, *args: Any, on_gpu: StorageTable[bool], claims_cuda: bool) -> None:
        """The keywords are `Placement`'s. `on_gpu` outlives the run, as cached tensors do."""
        super().__init__(*args)
        self._steps: list[Kernel | Wait] = []
        self._host_operators = 0
        #: By autograd node. Those of one recurrent layer share a list, until its kernel is listed.
        self._of_recurrent: dict[int | None, list[Kernel]] = {}
        taints = self._executor.taints
        self._placement = Placement(on_gpu, taints, self._wait, self._launch_whole, claims_cuda)

    def call(self, model: nn.Module, call: Call, is_on_cpu: bool) -> None:
        given = [*model.parameters(), *model.buffers(), *tensors_in((call.args, call.kwargs))]
        self._placement.put([one for one in given if not nn.parameter.is_lazy(one)], True)

        super().call(model, call, is_on_cpu)
        self._log.add(Launches(tuple(self._steps)))

    def _forward(self, model: nn.Module, call: Call) -> Any:
        with self._placement, patch("torch.cuda.synchronize", lambda device=None: self._wait()):
            return super()._forward(model, call)

    def _wait(self, bytes_copied: int = 0) -> None:
        line = running_line()
        self._steps.append(Wait(self._pricing.place().module, line.place, line.code, bytes_copied))

    def _launch(
        self, name: str, macs: int, moved: int, operands: list[Tensor], results: list[Tensor]
    ) -> None:
        if not moved:  # an empty tensor launches nothing
            return
        tensors = [tensor for tensor in (*operands, *results) if is_plain(tensor)]
        self._steps.append(
            Kernel(
                module=self._scripted_owner(operands) or self._pricing.place().module,
                operator=name.rpartition("::")[2],
                macs=macs,
                bytes_moved=moved,
                shapes=tuple(tuple(tensor.shape) for tensor in tensors),
                is_half=any(one.element_size() == 2 for one in results[:1]),
                is_strided=not all(map(Tensor.is_contiguous, tensors)),
                host_operators=self._host_operators,
            )
        )
        self._host_operators = 0

    def _launch_whole(
        self, name: str, operands: list[Tensor], results: list[Tensor], macs: int = 0
    ) -> None:
        """List a call whose own kernels cannot be seen as one kernel."""
        self._placement.put(results, True)
        self._launch(name, macs, bytes_of_a_call(name, operands, results), operands, results)

    def module(self, name: str, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        """One activation layer may serve every block. Its kernels are then its caller's."""
        if self._modules and not name.startswith(f"{self._modules[-1].name}.".lstrip(".")):
            name = self._modules[-1].name if next(module.parameters(), None) is None else name
        return super().module(name, module, forward, args, kwargs)

    def whole_operator(
        self, operator: Operator, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        """cuDNN runs a recurrent layer in one call, where a CPU has kernels for each step."""
        start, first_node = len(self._steps), private.next_node_number()
        result = super().whole_operator(operator, args, kwargs, run)
        if operator.name in _RECURRENT and len(self._steps) > start:
            costs = _costs(operator.formula, lambda: operator.bind(args, kwargs), result)
            # The last argument is `batch_first`, unless the second has a packed sequence's steps.
            is_packed = isinstance(args[3], list | tuple)
            length = len(args[1]) if is_packed else args[0].shape[int(args[-1])]
            del self._steps[start:]
            macs = sum(cost.macs for cost in costs)
            self._launch_whole(operator.name, flat_tensors(args), flat_tensors(result), macs)
            forward: Any = self._steps[-1]
            self._steps[-1] = forward = forward._replace(serial_steps=length * args[4 + is_packed])
            backward = forward._replace(macs=sum(cost.backward for cost in costs))
            nodes = range(first_node, private.next_node_number())
            self._of_recurrent.update(dict.fromkeys(nodes, [backward]))
        return result

    def dispatch(self, overload: Any, args: Any, kwargs: Any) -> Any:
        self._host_operators += operator_of(overload).is_view
        return super().dispatch(overload, args, kwargs)

    def kernel(self, kernel: KernelCall) -> Any:
        operator, placement = kernel.operator, self._placement
        result = super().kernel(kernel)
        if placement.hides_operators or operator.is_view:
            return result
        if operator.name.startswith("quantized::"):
            raise InputError(
                "The model's quantized operators do not run on a GPU. Leave out `gpu=`."
            )
        if self._pricing.is_computing_gradients:
            if (gradients := self._of_recurrent.get(private.running_node_number())) is not None:
                self._steps += gradients
                gradients.clear()
                return result
        results = flat_tensors([result])
        is_made = operator.allocates or not kernel.tensors
        on_gpu = (
            placement.makes_on_gpu if is_made else any(map(placement.is_on_gpu, kernel.tensors))
        )
        must_wait = on_gpu and makes_the_host_wait(kernel, placement.is_on_gpu)
        if not operator.mutates:
            placement.put(results, on_gpu)
        if on_gpu and not (operator.leaves_uninitialised or operator.name in _NO_KERNEL):
            macs = sum(cost.macs for cost in _costs(operator.formula, kernel.bound, result))
            self._launch(operator.name, macs, bytes_moved(kernel, results), kernel.tensors, results)
        else:
            self._host_operators += 1
        if must_wait:
            self._wait()
        return result

    # No operator shows the kernels of an extension, nor those that capacity mode skips for it.

    def _extension(self, *arguments: Any) -> Any:
        (name, formula, inputs, _, context), start = arguments, len(self._steps)
        result = super()._extension(*arguments)
        costs = _costs(formula, lambda: inputs, result)
        if context is not None:
            context.d2flops_backward_macs = sum(cost.backward for cost in costs)
        if costs or len(self._steps) == start or is_named_like_nms(name):
            del self._steps[start:]
            macs = sum(cost.macs for cost in costs)
            self._launch_whole(name, flat_tensors(inputs), tensors_in(result), macs)
            if is_named_like_nms(name):
                self._wait()
        return result

    def _autograd_backward(self, cls: type, backward: Callable[..., Any], args: Any) -> Any:
        start, macs = len(self._steps), getattr(args[0], "d2flops_backward_macs", 0)
        result = super()._autograd_backward(cls, backward, args)
        if macs or len(self._steps) == start:
            del self._steps[start:]
            self._launch_whole(cls.__name__, flat_tensors(args[1:]), tensors_in(result), macs)
        return result


def _costs(formula: Formula | None, inputs: Callable[[], Any], result: Any) -> tuple[Cost, ...]:
    return (price(formula, inputs(), result) or ()) if formula else ()
