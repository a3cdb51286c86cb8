"""What a detection model costs, and which of its parameters never train."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from d2flops.version import __version__

# The module of each public name. It is imported on first use, so that the help needs no torch.
_HOMES = {
    "errors": "Error",
    "results.summary": "Summary",
    "results.diagnosis_data": "Reason",
    "reports": "Report DatasetReport Comparison FitReport ParameterDiagnosis",
    "torch_utils.call": "Call",
    "torch_utils.rules": "register_rule",
    "families.family": "Family",
    "tracing.flatten": "flatten_to_tuple",
    "tracing.containers": "register_type",
    "tracing.adapter": "TracingAdapter",
    "tracing.fvcore_classes": "FlopCountAnalysis ActivationCountAnalysis flop_count_operators "
    "activation_count_operators parameter_count parameter_count_table",
    "settings": "Model",
    "api": "count compare sweep table analyze analyze_dataset fit diagnose_parameters",
    "passes.unused.diagnosis": "find_unused_parameters",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_HOME_OF)  # noqa: PLE0605

if TYPE_CHECKING:
    from d2flops.api import (
        analyze,
        analyze_dataset,
        compare,
        count,
        diagnose_parameters,
        fit,
        sweep,
        table,
    )
    from d2flops.errors import Error
    from d2flops.families.family import Family
    from d2flops.passes.unused.diagnosis import find_unused_parameters
    from d2flops.reports import Comparison, DatasetReport, FitReport, ParameterDiagnosis, Report
    from d2flops.results.diagnosis_data import Reason
    from d2flops.results.summary import Summary
    from d2flops.settings import Model
    from d2flops.torch_utils.call import Call
    from d2flops.torch_utils.rules import register_rule
    from d2flops.tracing.adapter import TracingAdapter
    from d2flops.tracing.containers import register_type
    from d2flops.tracing.flatten import flatten_to_tuple
    from d2flops.tracing.fvcore_classes import (
        ActivationCountAnalysis,
        FlopCountAnalysis,
        activation_count_operators,
        flop_count_operators,
        parameter_count,
        parameter_count_table,
    )


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'd2flops' has no attribute {name!r}")
    return getattr(import_module(f"d2flops.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
