"""Recurrent layers: the gate and projection products, for the time steps that really run."""

from collections.abc import Callable, Iterator
from math import prod
from typing import Any

from d2flops.costs.record import Cost, Record, contraction, needs_grad
from d2flops.costs.table import Formula, register


def _layers(operator: str, gates: int) -> Formula:
    def price(call: Record) -> Iterator[Cost]:
        x, *rest = call.inputs
        if not isinstance(rest[2], bool):  # a packed sequence: its batch sizes come second
            rest = rest[1:]
        states = rest[0] if isinstance(rest[0], list) else [rest[0]]
        # state: (layers * directions, batch, width); a projecting LSTM's cell is wider
        (cells, batch, width), hidden = states[0], states[-1][-1]
        directions = call.outputs[0][-1] // width
        per_cell = len(rest[1]) // cells if isinstance(rest[1], list) else 0
        rows, features, input_grad = prod(x[:-1]), x[-1], needs_grad(x)
        for layer in range(cells // directions):
            output_grad = False
            for cell in range(layer * directions, (layer + 1) * directions):
                weights = rest[1][cell * per_cell : (cell + 1) * per_cell] if per_cell else [None]
                state_grad = input_grad or needs_grad(*weights, *states)
                # The first step passes no gradient back unless the initial state wants one.
                state_rows = rows if needs_grad(states[0]) else (rows - batch) * state_grad
                matrices = [
                    (gates * hidden, features, weights[0], rows * input_grad),
                    (gates * hidden, width, weights[min(1, len(weights) - 1)], state_rows),
                ]
                if width != hidden:
                    matrices.append((width, hidden, weights[-1], rows * state_grad))
                for outputs, inputs, weight, grad_rows in matrices:
                    backward = outputs * inputs * (grad_rows + rows * needs_grad(weight))
                    yield Cost(operator, rows * outputs * inputs, rows * outputs, backward=backward)
                output_grad |= state_grad
            features, input_grad = directions * width, output_grad

    return price


def _cell(gates: int) -> Formula:
    # Named as a trace sees it, which is as two linear layers.
    def price(call: Record) -> Iterator[Cost]:
        x, state, input_weight, state_weight = call.inputs[:4]
        state = state[0] if isinstance(state, list) else state  # (batch, hidden)
        outputs = gates * state.numel
        yield contraction("linear", outputs * x[-1], outputs, x, input_weight)
        yield contraction("linear", outputs * state[-1], outputs, state, state_weight)

    return price


for _kind, _gates in {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}.items():
    register(f"{_kind} quantized_{_kind}", _layers(_kind.partition("_")[0], _gates))
    register(f"{_kind}_cell quantized_{_kind}_cell", _cell(_gates))
    register(f"quantized_{_kind}_cell_dynamic", _cell(_gates), "quantized")
register("_lstm_mps", _layers("lstm", 4))


def _fused(operator: str, weights_among: Callable[[tuple[Any, ...]], Any]) -> Formula:
    def price(call: Record) -> Iterator[Cost]:
        rows = prod(call.inputs[0][:-1])  # each matrix meets each step of each sequence once
        for weight in weights_among(call.inputs):
            if len(weight) == 2:
                yield contraction(operator, rows * weight.numel, rows * weight[0], weight, weight)

    return price


register("mkldnn_rnn_layer", _fused("lstm", lambda inputs: inputs[1:3]))
register("_cudnn_rnn miopen_rnn", _fused("rnn", lambda inputs: inputs[1]))
