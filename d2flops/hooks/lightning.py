"""Lightning's `FlopCount` callback, and functions that count a model as fvcore or DeepSpeed do."""

import copy
import importlib
import importlib.util
import logging
from collections.abc import Sequence
from typing import Any

import torch
from fvcore.nn import flop_count_table
from torch import nn

from d2flops.compat._layers import blank_input
from d2flops.errors import Error, MissingDependencyError
from d2flops.families.registry import isolated_libraries
from d2flops.guard.model_guard import guarded_for_inference, refuse_if_sharded
from d2flops.hooks._log import log_failure
from d2flops.passes.cost_report import report_on_inputs
from d2flops.render.tables.sentences import warnings
from d2flops.settings import Settings
from d2flops.torch_utils.call import Call, as_call
from d2flops.torch_utils.devices import usable
from d2flops.torch_utils.objects import map_tensors, private_copy
from d2flops.tracing.fvcore_classes import ActivationCountAnalysis, FlopCountAnalysis

__all__ = ["FlopCount", "profile_deepspeed", "profile_fvcore"]

_logger = logging.getLogger(__name__)

_DEFAULT_SIZE = (3, 224, 224)


def _callback_classes() -> list[Any]:
    """The `Callback` of each installed Lightning package, as a trainer accepts only its own."""
    packages = ("lightning.pytorch", "pytorch_lightning")
    names = [name for name in packages if importlib.util.find_spec(name.split(".")[0])]
    if not names:
        raise MissingDependencyError(
            "d2flops.hooks.lightning needs Lightning. Run `pip install lightning`."
        )
    return [importlib.import_module(name).Callback for name in names]


class UnknownProfilerError(Error, NotImplementedError):
    """A profiler other than fvcore and DeepSpeed was asked for."""


def _require_deepspeed() -> None:
    if importlib.util.find_spec("deepspeed") is None:
        raise MissingDependencyError(
            "The deepspeed profiler needs DeepSpeed. Run `pip install deepspeed`."
        )


def profile_fvcore(
    model: nn.Module,
    input_size: Sequence[int] = _DEFAULT_SIZE,
    input_dtype: torch.dtype = torch.float32,
    max_depth: int = 4,
    batch_size: int = 1,
    detailed: bool = False,
) -> tuple[FlopCountAnalysis, int, ActivationCountAnalysis, int]:
    """Counts the model in eval mode, on zeros of shape `(batch_size, *input_size)`.

    Returns the FLOP analysis, its total, the activation analysis and its total. `detailed` also
    prints fvcore's table, down to `max_depth`.
    """
    example = blank_input(model, input_size, batch_size, input_dtype)
    flops, activations = FlopCountAnalysis(model, example), ActivationCountAnalysis(model, example)
    with guarded_for_inference(model):
        totals = flops.total(), activations.total()
    if detailed:
        print(flop_count_table(flops, max_depth, activations))
    return flops, totals[0], activations, totals[1]


def profile_deepspeed(
    model: nn.Module,
    input_size: Sequence[int] = _DEFAULT_SIZE,
    input_dtype: torch.dtype = torch.float32,
    batch_size: int = 1,
    detailed: bool = False,
) -> tuple[int, int]:
    """Returns `(macs, 0)` for an input of zeros: DeepSpeed's profiler counts no activations."""
    example = blank_input(model, input_size, batch_size, input_dtype)
    return _deepspeed_macs(model, Call(example), detailed), 0


def _deepspeed_macs(model: nn.Module, call: Call, detailed: bool = False) -> int:
    _require_deepspeed()
    from deepspeed.profiling.flops_profiler import FlopsProfiler

    with guarded_for_inference(model) as guard:
        guard.snapshot.copy_everything()  # no recorder is watching for in-place writes
        copies = map_tensors(call, private_copy)
        profiler = FlopsProfiler(model)
        profiler.start_profile()
        try:
            with guard.run(call, isolated_libraries), torch.no_grad():
                model(*copies.args, **copies.kwargs)
            if detailed:
                profiler.print_model_profile(detailed=True)
            return int(profiler.get_total_macs())
        finally:
            profiler.end_profile()  # which undoes its patches of torch


class FlopCount(*_callback_classes()):  # type: ignore[misc]
    """Logs `GMACs` (fvcore's metric) and `MActs` as hyperparameters when `Trainer.fit` starts.

    The model is counted on `inputs` if given, which is what `d2flops.analyze` takes. Otherwise
    it gets zeros of `input_size`, or, if that is left at its default, the module's
    `example_input_array` where it has one. A failure is logged, and training goes on.
    """

    def __init__(
        self,
        profilers: str | Sequence[str] = ("fvcore",),
        input_size: Sequence[int] | None = _DEFAULT_SIZE,
        input_dtype: torch.dtype = torch.float32,
        device: str | torch.device | None = None,
        *,
        inputs: Any = None,
    ) -> None:
        self.profilers = (profilers,) if isinstance(profilers, str) else tuple(profilers)
        for profiler in self.profilers:
            if profiler not in ("fvcore", "deepspeed"):
                raise UnknownProfilerError(
                    f"Unknown profiler {profiler!r}. Use 'fvcore' or 'deepspeed'."
                )
        if "deepspeed" in self.profilers:
            _require_deepspeed()
        self.input_size, self.input_dtype, self.device = input_size, input_dtype, device
        self.inputs = inputs

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.is_global_zero:
            return
        try:
            figures = self._count(pl_module, trainer.precision_plugin)
        except Exception as error:
            log_failure(_logger, "FlopCount could not count the model", error)
            return
        _logger.info("Model cost: %s", figures)
        for logger in trainer.loggers:
            logger.log_hyperparams(dict(figures))

    def _count(self, module: Any, precision: Any) -> dict[str, float]:
        """Chooses the inputs, and counts on them under the trainer's precision plug-in."""
        refuse_if_sharded(module)
        if self.device is not None and usable(self.device) != module.device:
            # A copy moves, so that the optimizer's parameters stay where they are.
            module = copy.deepcopy(module).to(self.device)

        def count(call: Call) -> dict[str, float]:
            call = map_tensors(call, lambda x, _: precision.convert_input(x.to(module.device)))
            with precision.forward_context():
                return self._figures(module, call)

        if self.inputs is not None:
            return count(as_call(self.inputs))
        example = module.example_input_array
        size_is_given = self.input_size is not None and self.input_size is not _DEFAULT_SIZE
        if example is None or size_is_given:
            size = self.input_size or _DEFAULT_SIZE
            return count(Call(blank_input(module, size, dtype=self.input_dtype)))
        if isinstance(example, dict):
            return count(Call(**example))
        if not isinstance(example, list):
            return count(as_call(example))
        try:
            return count(Call(*example))  # Lightning's own summary takes a list for the arguments
        except Exception:
            return count(Call(example))  # but a detector takes its batch as one list

    def _figures(self, module: Any, call: Call) -> dict[str, float]:
        figures = {}
        if "deepspeed" in self.profilers:
            figures["GMACs"] = _deepspeed_macs(module, call) / 1e9
        if "fvcore" in self.profilers:
            data = report_on_inputs(module, [call], Settings())
            for warning in warnings(data):
                _logger.warning("%s", warning)
            figures["GMACs"] = data.total["fvcore"].mean / 1e9
            figures["MActs"] = data.total["activations"].mean / 1e6
        return figures
