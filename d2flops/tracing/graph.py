"""Tracing a model, and pricing the nodes of its graph with the formulas of `d2flops.costs`.

A node's scope names the modules that were running when it was recorded, joined by "/". A module
with a rule from `register_rule` is priced as a whole, so its nodes get `RULED_SCOPE` as well.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from d2flops.costs import FORMULAS, Cost, Record, Shape, Unpriceable
from d2flops.costs.free import is_free, is_free_composite
from d2flops.errors import Error, TraceError, first_line
from d2flops.families.registry import isolated_libraries
from d2flops.guard.interception import intercept_modules
from d2flops.guard.model_guard import guarded
from d2flops.torch_utils import private, rules
from d2flops.torch_utils.objects import private_copy
from d2flops.torch_utils.operators import allocates, operator_named, price


class Trace(NamedTuple):
    """A traced call of a model."""

    graph: Any
    #: For each call of a module with a rule: the modules then running, outermost first, and costs.
    ruled_calls: list[tuple[list[str], tuple[Cost, ...]]]
    #: The modules that ran, whether or not the graph shows it.
    called: set[str]
    #: The modules with costly work that the tracer dropped, as it reaches no output.
    dropped: set[str]


RULED_SCOPE = "<ruled>"


def trace(model: nn.Module, inputs: tuple[torch.Tensor, ...], given: Any) -> Trace:
    """Trace the model on `inputs`, which were flattened from `given`, and restore all three."""
    running: list[str] = []
    ruled_calls: list[tuple[list[str], tuple[Cost, ...]]] = []
    called: set[str] = set()
    recorded: Counter[str] = Counter()

    def around(name: str, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        formula = None if RULED_SCOPE in running else rules.rule_for_class(type(module))
        scopes = [name, RULED_SCOPE] if formula else [name]
        running.extend(scopes)
        called.add(name)
        try:
            # In inference mode the tracer misses convolutions.
            with private.trace_scope(scopes), torch.inference_mode(False), torch.no_grad():
                result = forward(*args, **kwargs)
        finally:
            del running[-len(scopes) :]
        if not running and torch.jit.is_tracing():
            recorded.update(_priced_nodes_by_module(private.graph_so_far()))
        if formula:
            ordered = rules.in_signature_order(forward, args, kwargs)
            ruled_calls.append(([*running, name], price(formula, ordered, result, module) or ()))
        return result

    with guarded(model, training=None) as guard, guard.run(given, isolated_libraries):
        guard.snapshot.copy_everything()  # a mode that watched for writes would blind the tracer
        intercept_modules(model, around)
        copies = tuple(map(private_copy, inputs))
        try:
            graph, outputs = private.trace_graph(model, copies)
        except Error:
            raise
        except Exception as error:
            failure = error
        else:
            if not outputs:  # a trace keeps only the work that reaches an output
                raise _cannot_trace("it returns no tensor")
            return Trace(graph, ruled_calls, called, set(recorded - _priced_nodes_by_module(graph)))
        model(*map(private_copy, inputs))  # the model's own exception passes as it is
    raise _cannot_trace(first_line(failure)) from failure


def _priced_nodes_by_module(graph: Any) -> Counter[str]:
    priced = (node for node in _nested_nodes(graph) if node.kind() in FORMULAS)
    scopes = (node.scopeName().split("/") for node in priced)
    return Counter(names[-1] for names in scopes if RULED_SCOPE not in names)


def _nested_nodes(block: Any) -> Iterator[Any]:
    """The nodes at any depth. While tracing, each module's nodes are in a block of their own."""
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nested_nodes(inner)


def _cannot_trace(cause: str) -> TraceError:
    return TraceError(
        f"torch.jit cannot trace this model ({cause}). "
        "d2flops.analyze(model, inputs) counts it without tracing."
    )


def node_kind(node: Any) -> str:
    """The node's operator as fvcore names it, such as "aten::add" or "prim::PythonOp.MyOp"."""
    kind = node.kind()
    return f"{kind}.{node.pyname()}" if kind == "prim::PythonOp" else kind


def _argument(value: Any) -> Any:
    """A node's input as formulas take it: a tensor's shape, a list, or a Python constant."""
    if value.isCompleteTensor():
        shape = Shape(value.type().sizes())
        shape.is_complex = getattr(value.type().dtype(), "is_complex", False)
        return shape
    if value.node().kind() == "prim::ListConstruct":
        return [_argument(item) for item in value.node().inputs()]
    if value.type().kind() == "TensorType":
        raise Unpriceable  # inside a scripted function, where the trace has no shapes
    return value.toIValue()


def _record(node: Any) -> Record:
    inputs = [_argument(value) for value in node.inputs()]
    if node.kind() == "prim::PythonOp":
        tensors, scalars = iter(inputs), iter(node.scalar_args())
        # The calling convention has a letter for each argument, which is "d" for a tensor.
        inputs = [next(tensors if letter == "d" else scalars) for letter in node.cconv()]
        inputs += [None] * 8  # optional arguments that were left out
    outputs = [Shape(value.type().sizes()) for value in node.outputs() if value.isCompleteTensor()]
    if not outputs:
        raise Unpriceable
    return Record(tuple(inputs), tuple(outputs))


def _is_free(node: Any) -> bool:
    kind = node.kind()
    if is_free(kind):
        return True
    operator = operator_named(kind, private.overload_name(node))
    if operator is None or not private.is_dispatched(operator.overload):
        return is_free_composite(kind)  # it exists only in TorchScript
    return operator.is_free


def _costly_nodes(block: Any) -> int:
    """How many nodes, at any depth, may do multiply-adds."""
    return sum(not _is_free(node) for node in _nested_nodes(block))


def unpriced_calls(graph: Any) -> set[str]:
    """The kinds of node that call scripted functions, unless these do no multiply-adds, like NMS.

    A trace has no shapes inside them, nor how often their loops ran.
    """
    calls = {node.kind() for node in graph.nodes()} & {"prim::CallFunction", "prim::CallMethod"}
    are_costly = calls and _costly_nodes(private.inlined(graph)) != _costly_nodes(graph)
    return calls if are_costly else set()


def price_node(node: Any) -> list[Cost] | None:
    """The node's costs: empty if it is free, None if it may be costly and cannot be priced."""
    try:
        if node.kind() == "prim::PythonOp":
            return _price_function(node)
        if (formula := FORMULAS.get(node.kind())) is not None:
            return list(formula(_record(node)))
    except Unpriceable:
        return None
    return [] if _is_free(node) and not any(map(_costly_nodes, node.blocks())) else None


def _price_function(node: Any) -> list[Cost] | None:
    """Price an autograd function by its rule or formula, or else by its traced `forward`."""
    cls = node.pyobj().__self__
    if (formula := rules.function_formula(cls)) is not None:
        return list(formula(_record(node)))
    body = node.g("Subgraph") if node.hasAttribute("Subgraph") else None
    if body is None or not _is_traced_through(body):
        is_empty = all(0 in out.type().sizes() for out in node.outputs() if out.isCompleteTensor())
        return [] if is_empty or cls.__module__.startswith("torch.") else None
    priced = [price_node(inner) for inner in body.nodes()]
    return None if None in priced else [cost for costs in priced for cost in costs or ()]


def _is_traced_through(body: Any) -> bool:
    """Whether traced operators lead from the inputs' values to an output, unlike an extension."""
    derived = {value.unique() for value in body.inputs()}
    for node in body.nodes():
        uses_values = node.kind() != "aten::size" and not allocates(node.kind())
        if uses_values and any(value.unique() in derived for value in node.inputs()):
            derived.update(value.unique() for value in node.outputs())
    return any(value.unique() in derived for value in body.outputs())
