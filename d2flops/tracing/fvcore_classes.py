"""fvcore's analyses, for structured inputs and with d2flops' formulas, and its parameter table."""

import copy
import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import fvcore.nn
import torch
from fvcore.nn import parameter_count
from fvcore.nn.jit_analysis import JitModelAnalysis, Statistics
from tabulate import tabulate
from torch import nn

from d2flops.costs import Cost
from d2flops.guard.model_guard import guarded_for_inference
from d2flops.tracing.adapter import TracingAdapter
from d2flops.tracing.graph import RULED_SCOPE, Trace, node_kind, price_node, trace, unpriced_calls

# Where fvcore writes its own warnings, so that one setting covers both.
_logger = logging.getLogger(JitModelAnalysis.__module__)

Analysis = TypeVar("Analysis", bound="_AdaptedAnalysis")

_INDENT = "\N{OPEN BOX}"  # in a table, since tabulate may strip real spaces


class _AdaptedAnalysis(JitModelAnalysis):
    """fvcore's analysis, over a `TracingAdapter` and with our formulas."""

    _stats: Statistics | None
    _uses_formulas = True

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        adapter = TracingAdapter(model, inputs, allow_non_tensor=True)
        JitModelAnalysis.__init__(self, adapter, adapter.flattened_inputs)

    def _measure(self, cost: Cost) -> int:
        """The part of an operator's cost that this analysis counts."""
        raise NotImplementedError

    def set_op_handle(self: Analysis, *args: Any, **kwargs: Any) -> Analysis:
        """Set fvcore handles, which take the place of formulas. None leaves an operator out."""
        super().set_op_handle(*args, **kwargs)
        for name, handle in [*kwargs.items(), *zip(args[::2], args[1::2], strict=True)]:
            if handle is None:
                self._op_handles.pop(name, None)
        return self

    def clear_op_handles(self: Analysis) -> Analysis:
        """Drop the handles and the formulas, so that only handles that are set later count."""
        self._uses_formulas = False
        return super().clear_op_handles()

    def copy(
        self: Analysis, new_model: nn.Module | None = None, new_inputs: Any = None
    ) -> Analysis:
        """A new analysis of the same class and settings, optionally of another model or inputs."""
        twin = copy.copy(self)
        model = self._model.model if new_model is None else new_model
        inputs = self._model.inputs if new_inputs is None else new_inputs
        _AdaptedAnalysis.__init__(twin, model, inputs)
        twin._op_handles, twin._ignored_ops = dict(self._op_handles), set(self._ignored_ops)
        twin.unsupported_ops_warnings(self._enable_warn_unsupported_ops)
        twin.uncalled_modules_warnings(self._enable_warn_uncalled_mods)
        return twin.tracer_warnings(self._warn_trace).ancestor_mode(self._ancestor_mode)

    def unsupported_ops(self, module_name: str = "") -> Counter[str]:
        """How often the module called each operator that may be costly and was not counted."""
        self._analyze()
        return super().unsupported_ops(module_name)

    def _analyze(self) -> Statistics:
        if self._stats is None:
            with warnings.catch_warnings():
                if self._warn_trace == "none":
                    warnings.simplefilter("ignore")
                elif self._warn_trace == "no_tracer_warning":
                    warnings.simplefilter("ignore", torch.jit.TracerWarning)
                traced = trace(self._model, self._inputs, self._model.inputs)
            self._stats = self._statistics(traced)
            self._warn_unsupported_ops(self._stats.unsupported_ops[""])
            self._warn_uncalled_mods(self._stats.uncalled_mods)
            if traced.dropped and self._enable_warn_uncalled_mods:
                _logger.warning(
                    "These modules ran work that reaches no output of the model. A trace drops "
                    "such work, so it is not in the count; d2flops.analyze counts it.\n%s",
                    ", ".join(sorted(traced.dropped)),
                )
        return self._stats

    def _statistics(self, traced: Trace) -> Statistics:
        names = dict.fromkeys(self._aliases.values())
        counts: dict[str, Counter[str]] = {name: Counter() for name in names}
        unsupported: dict[str, Counter[str]] = {name: Counter() for name in names}
        seen, unpriced = set(traced.called), unpriced_calls(traced.graph)
        for scopes, costs in traced.ruled_calls:
            for name in self._attributed_to(scopes):
                counts[name] += self._sum(costs)
        for node in traced.graph.nodes():
            scopes = node.scopeName().split("/")
            seen.update(scopes)
            count = Counter() if RULED_SCOPE in scopes else self._count(node, unpriced)
            if count is None:
                for name in self._attributed_to(scopes):
                    unsupported[name][node_kind(node)] += 1
            elif count:
                for name in self._attributed_to(scopes):
                    counts[name] += count
        called = {above for name in seen & names.keys() for above in self._get_all_ancestors(name)}
        return Statistics(counts, unsupported, set(names) - called)

    def _attributed_to(self, scopes: list[str]) -> set[str]:
        """The modules whose counts include a node, given the modules that were running."""
        if self._ancestor_mode == "caller":
            return {"", *scopes}
        return self._get_all_ancestors(scopes[-1])

    def _count(self, node: Any, unpriced: set[str]) -> Counter[str] | None:
        """A node's count by operator, or None if it is unsupported."""
        kind = node_kind(node)
        if kind in self._op_handles:
            count = self._op_handles[kind](list(node.inputs()), list(node.outputs()))
            return Counter(
                count if isinstance(count, Mapping) else {self._simplify_op_name(kind): count}
            )
        if kind in self._ignored_ops:
            return Counter()
        costs = None if kind in unpriced else price_node(node)
        return None if costs is None or (costs and not self._uses_formulas) else self._sum(costs)

    def _sum(self, costs: Iterable[Cost]) -> Counter[str]:
        by_operator: Counter[str] = Counter()
        for cost in costs:
            by_operator[cost.operator] += self._measure(cost)
        return +by_operator  # without the zeros


class FlopCountAnalysis(_AdaptedAnalysis, fvcore.nn.FlopCountAnalysis):
    """fvcore's `FlopCountAnalysis`, for a model with structured inputs and outputs.

    ::

        flops = FlopCountAnalysis(model, [{"image": image}])
        flops.total(), flops.by_operator(), flops.by_module()["model.backbone"]

    `inputs` is a tuple of the model's arguments, a `Call` with keywords, or a single argument.
    As in fvcore, one FLOP is one multiply-add. Module names start with `model.`.

    The first query traces the model, in its current train or eval mode, and leaves it as it was.
    If torch.jit cannot trace it, the query raises; `d2flops.analyze` counts without tracing.
    """

    def _measure(self, cost: Cost) -> int:
        return cost.macs + cost.other


class ActivationCountAnalysis(_AdaptedAnalysis, fvcore.nn.ActivationCountAnalysis):
    """Like `FlopCountAnalysis`, but counts the output elements of convolutions and matmuls."""

    def _measure(self, cost: Cost) -> int:
        return cost.activations


def _in_eval_mode(analysis: Any, model: nn.Module, unit: float) -> defaultdict[str, float]:
    with guarded_for_inference(model):
        return defaultdict(float, {op: n / unit for op, n in analysis.by_operator().items()})


def flop_count_operators(model: nn.Module, inputs: Any) -> defaultdict[str, float]:
    """Run `FlopCountAnalysis` in eval mode, and return billions of FLOPs by operator name."""
    return _in_eval_mode(FlopCountAnalysis(model, inputs), model, 1e9)


def activation_count_operators(
    model: nn.Module, inputs: Any, *, supported_ops: Mapping[str, Any] | None = None
) -> defaultdict[str, float]:
    """Run `ActivationCountAnalysis` in eval mode, and return millions of activations by operator.

    `supported_ops` maps names such as "aten::add" to fvcore handles, as `set_op_handle` takes them.
    """
    analysis = ActivationCountAnalysis(model, inputs).set_op_handle(**(supported_ops or {}))
    return _in_eval_mode(analysis, model, 1e6)


def _abbreviated(count: int) -> str:
    for unit, size in (("G", 1e9), ("M", 1e6), ("K", 1e3)):
        if count > size / 10:
            return f"{count / size:.1f}{unit}"
    return str(count)


def parameter_count_table(model: nn.Module, max_depth: int = 3) -> str:
    """A Markdown table of each module's parameter count and each parameter's shape."""
    counts = parameter_count(model)
    shapes = {name: str(tuple(weight.shape)) for name, weight in model.named_parameters()}
    rows = [("model", _abbreviated(counts.pop("", 0)))]
    for name, count in counts.items():  # a module comes just before what it holds
        depth = name.count(".") + 1
        if depth <= max_depth:
            indent = _INDENT * depth
            rows.append((indent + name, indent + (shapes.get(name) or _abbreviated(count))))
    table = tabulate(rows, ["name", "#elements or shape"], "pipe", disable_numparse=True)
    return table.replace(_INDENT, " ")
