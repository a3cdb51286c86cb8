"""The public functions that count a model. `settings.py` declares their keywords.

Each imports its pass only when it is called, so that reading a saved report needs no torch.
"""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from d2flops.errors import InputError, UnknownNameError, converted, suggestion
from d2flops.progress import progress_on
from d2flops.reports import (
    Comparison,
    CostReport,
    DatasetReport,
    FitReport,
    ParameterDiagnosis,
    Report,
)
from d2flops.results.method import Mode
from d2flops.results.table_data import ComparisonData
from d2flops.settings import Model, Parts, PathName, Precision, Settings, as_model, declared
from d2flops.tables.comparison import comparison_of, require_several
from d2flops.tables.sweeps import sweep_of

if TYPE_CHECKING:
    import torch
    from torch import nn

Function = TypeVar("Function", bound=Callable[..., Any])


def _documents_its_settings(function: Function) -> Function:
    """Add the help of each setting that the function takes to its docstring."""
    every, names = declared(Settings), inspect.signature(function).parameters
    lines = [f"    {name}: {every[name].help}" for name in names if name in every]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Settings:", *lines])
    return function


def _settings(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Settings:
    """The settings among a function's arguments. Those that are not its defaults were given."""
    every, parameters = declared(Settings), inspect.signature(function).parameters
    defaults = {name: one.default for name, one in parameters.items() if name in every}
    given = {
        name: arguments[name]
        for name, default in defaults.items()
        if type(arguments[name]) is not type(default) or arguments[name] != default
    }
    # `fit` has None for a batch size and a precision, which it chooses unless they are given.
    usable = {name: value for name, value in defaults.items() if value is not None}
    return replace(Settings.for_command(function.__name__, usable | given), given=tuple(given))


@_documents_its_settings
def count(
    model: "PathName | Model | nn.Module",
    data: PathName | None = None,
    *,
    images: PathName | None = None,
    shape: tuple[int, int] | None = None,
    num_inputs: int | None = 100,
    skip_unreadable: bool = False,
    mode: Mode | None = None,
    training: bool = False,
    sequence: bool = False,
    estimate: bool = True,
    device: "str | torch.device | None" = None,
    seed: int | None = None,
    workers: int | None = 1,
    parts: Parts | None = None,
    prompt: str | Sequence[str] | None = None,
    batch_size: int = 1,
    precision: Precision = "fp32",
    memory: bool = False,
    latency: bool = False,
    gpu: str | None = None,
) -> DatasetReport:
    """What a model costs over a dataset, as `d2flops analyze` reports it.

    `model` is a name, a `Model`, an `nn.Module` or the path of a saved report. Its family resizes
    each image and makes the inputs. A module is counted where it is, or as a copy on `device`.
    Ctrl-C raises a `KeyboardInterrupt` whose `report` covers the samples that were finished.
    """

    def only_report(found: ComparisonData) -> DatasetReport:
        if len(found.reports) != 1:
            name = as_model(model).name
            raise InputError(f"{name} is a comparison. Open it with d2flops.compare.")
        return DatasetReport(found.reports[0])

    return converted(only_report, comparison_of, [model], _settings(count, locals()))


@_documents_its_settings
def compare(
    models: "Iterable[PathName | Model | nn.Module | CostReport[Any]]",
    data: PathName | None = None,
    *,
    images: PathName | None = None,
    shape: tuple[int, int] | None = None,
    num_inputs: int | None = 100,
    skip_unreadable: bool = False,
    mode: Mode | None = None,
    training: bool = False,
    sequence: bool = False,
    estimate: bool = True,
    device: "str | torch.device | None" = None,
    seed: int | None = None,
    workers: int | None = 1,
    parts: Parts | None = None,
    prompt: str | Sequence[str] | None = None,
    batch_size: int = 1,
    precision: Precision = "fp32",
    memory: bool = False,
    latency: bool = False,
    gpu: str | None = None,
) -> Comparison:
    """Count models on the same images in the same mode, as `d2flops compare` does.

    Each of `models` is what `count` takes, or a report that it or `analyze` returned. The
    differences are from the first.
    """
    # A name is iterable too, and so is an `nn.Sequential`.
    if isinstance(models, str) or callable(models) or not isinstance(models, Iterable):
        raise InputError("A comparison takes two or more models, in a list: compare([a, b]).")
    settings, listed = _settings(compare, locals()), list(models)
    require_several(listed)
    return converted(Comparison, comparison_of, listed, settings)


def sweep(
    model: "PathName | Model | nn.Module",
    key: str,
    values: Iterable[Any],
    data: PathName | None = None,
    **settings: Any,
) -> Comparison:
    """Count a model for each value of one override, or of "shape", as the command's sweep does.

    `model` and `settings` are what `count` takes.
    """
    is_a_list = isinstance(values, Iterable) and not isinstance(values, str)
    # A NumPy array's own items would reach a config as NumPy's types.
    listed = list(getattr(values, "tolist", lambda: values)()) if is_a_list else []
    if not (listed and key and isinstance(key, str)):
        raise InputError('A sweep takes a key and a list of values: sweep(model, "KEY", [1, 2]).')
    given = _given(declared(Settings, command="analyze"), data, settings)
    shared = Settings.for_command("analyze", {"workers": 1} | given)
    return converted(Comparison, sweep_of, as_model(model), shared, key, listed)


def table(
    file_or_mapping: PathName | Mapping[str, Any], data: PathName | None = None, **settings: Any
) -> Comparison:
    """Make a paper's table, as `d2flops table` does. docs/tables.md describes the file's keys.

    A mapping has the same keys, and its rows' `model` may be anything that `compare` takes.
    `settings` are the keywords of `count` and of `Model`, and replace those at the table's top.
    """
    from d2flops.tables.table_file import read_table_file
    from d2flops.tables.table_reports import table_reports

    asked = _given(declared(Model, Settings, command="table"), data, settings)
    return converted(Comparison, table_reports, read_table_file(file_or_mapping, asked))


def _given(known: Mapping[str, Any], data: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of a function that takes `**settings`, each of which must be `known`."""
    if unknown := [name for name in settings if name not in known]:
        name = unknown[0]
        hint = " Give it to d2flops.Model." if name in declared(Model) else suggestion(name, known)
        raise UnknownNameError(f"There is no setting {name!r} here.{hint}")
    return settings if data is None else settings | {"data": data}


@_documents_its_settings
def analyze(
    model: "nn.Module",
    inputs: Any,
    *,
    mode: Mode = "measured",
    training: bool = False,
    parts: Parts | None = None,
    memory: bool = False,
    latency: bool = False,
    gpu: str | None = None,
) -> Report:
    """Count one call of `model` on your own inputs. The model is left as it was found.

    If `inputs` is a plain tuple, it is the list of arguments. `Call(*args, **kwargs)` adds
    keywords, and anything else is the only argument. Counting is in eval mode unless `training`.
    """
    from d2flops.passes.cost_report import report_on_inputs

    with progress_on(None):
        return converted(Report, report_on_inputs, model, [inputs], _settings(analyze, locals()))


@_documents_its_settings
def analyze_dataset(
    model: "nn.Module",
    samples: Iterable[Any],
    *,
    num_inputs: int | None = 100,
    mode: Mode = "measured",
    training: bool = False,
    sequence: bool = False,
    parts: Parts | None = None,
    memory: bool = False,
    latency: bool = False,
    gpu: str | None = None,
) -> DatasetReport:
    """Count `model` on each of your own `samples`, and summarise the costs.

    Each sample is what `analyze` takes as `inputs`, so a detectron2 test loader will do.
    """
    from d2flops.passes.cost_report import report_on_inputs

    settings = _settings(analyze_dataset, locals())
    return converted(DatasetReport, report_on_inputs, model, samples, settings)


@_documents_its_settings
def fit(
    model: "PathName | Model | nn.Module",
    data: PathName | None = None,
    *,
    gpu_memory: str | int | None = None,
    gpu: str | None = None,
    batch_size: int | None = None,
    ddp: bool = False,
    optimizer: str | None = None,
    precision: Precision | None = None,
    shape: tuple[int, int] | None = None,
    images: PathName | None = None,
    num_inputs: int | None = None,
    skip_unreadable: bool = False,
    device: "str | torch.device | None" = None,
    seed: int | None = None,
    prompt: str | Sequence[str] | None = None,
) -> FitReport:
    """Whether training fits on one GPU, as `d2flops fit` reports it. It needs no GPU.

    `model` is what `count` takes. The batch has the images of `data` with the most objects, at the
    largest size that training makes.
    """
    from d2flops.passes.fit.answer import fit_answer

    return FitReport(fit_answer(as_model(model), _settings(fit, locals())))


@_documents_its_settings
def diagnose_parameters(
    model: "PathName | Model | nn.Module",
    batches: Iterable[Any] | PathName | None = None,
    *,
    loss: Callable[[Any], Any] | None = None,
    data: PathName | None = None,
    images: PathName | None = None,
    shape: tuple[int, int] | None = None,
    num_inputs: int | None = 8,
    skip_unreadable: bool = False,
    batch_size: int = 1,
    device: "str | torch.device | None" = None,
    seed: int | None = None,
    workers: int | None = 1,
    prompt: str | Sequence[str] | None = None,
) -> ParameterDiagnosis:
    """Run forward and backward passes, and say which parameters do not train.

    `model` is what `count` takes. Each of `batches` is what `analyze` takes as `inputs`. Without
    them, batches are made from `data`, as `d2flops unused` makes them. A path in the place of
    `batches` is taken as `data`.

    The model returns a scalar, a dict of losses or an object with `.loss`; otherwise
    `loss(output)` must give one of these. Nothing is changed and no collective starts, so it may
    be called on one rank in the middle of training.
    """
    from d2flops.passes.unused.diagnosis import diagnose_on_batches, diagnose_on_data

    if isinstance(batches, str | os.PathLike) and data is None:
        data, batches = batches, None
    model, settings = as_model(model), _settings(diagnose_parameters, locals())
    if batches is None:
        return converted(ParameterDiagnosis, diagnose_on_data, model, settings, loss)
    with progress_on(None):
        return converted(ParameterDiagnosis, diagnose_on_batches, model, batches, settings, loss)
