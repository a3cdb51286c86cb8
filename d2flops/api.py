"""`count` and `compare`: from models' names and a dataset to reports.

Reading saved reports needs no torch, so the counting code is imported only when it is used.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TextIO

from d2flops.errors import InputError, Interrupted
from d2flops.parallel.distributed import World
from d2flops.planning.saved import Reports, is_saved_report, refuse_counting_settings, saved_reports
from d2flops.reports import Comparison, CostReport, DatasetReport
from d2flops.results.cost_data import ReportData
from d2flops.results.saved import report_from_dict
from d2flops.results.table_data import ComparisonData
from d2flops.settings import Mode, Model, Parts, PathName, Precision, Settings, as_model

if TYPE_CHECKING:
    import torch
    from torch import nn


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
) -> DatasetReport:
    """What a model costs over a dataset, as `d2flops analyze` reports it.

    Args:
        model: A name, a `Model`, an `nn.Module` or the path of a saved report. The model's
            family resizes each image and makes the inputs.
        data: A dataset's file or folder, an image, or a registered dataset's name. By default the
            config's dataset if it is on disk, and else the built-in scenes.
        images: The folder that holds a COCO JSON's images.
        shape: The (height, width) to give the model, in place of its own resizing.
        num_inputs: How many images to count, from the first by id. None counts them all.
        skip_unreadable: Leave out missing or damaged images, and say how many.
        mode: By default "measured" with trained weights and real images, and else "capacity".
        training: Count the forward and the backward pass.
        estimate: In measured mode, also estimate the mean of the whole dataset.
        device: By default the CPU at capacity, and else a GPU if there is one. An `nn.Module`
            is counted where it is, or as a copy on the device that you name.
        seed: By default the config's, or 0.
        workers: How many processes share the images. None starts as many as are worth it.
        parts: Modules to put in a part, as in {"neck": ["fusion"]}. The others keep theirs.
        prompt: What an open-vocabulary model is to find, one text for each class. By default the
            model's own vocabulary, or else the data's category names.
        batch_size: How many images make one sample, padded as the model's family pads them.
        precision: "fp16" and "bf16" run the model under autocast.
        memory: Also find the peak of live tensor bytes.
        latency: Also time the real model, in either mode.

    Ctrl-C raises a `KeyboardInterrupt` whose `report` covers the samples finished by then.
    """
    settings = Settings.among(locals())
    (first, *others), interrupted, _ = cost_reports([model], settings)
    if others:
        raise InputError(f"{as_model(model).name} is a comparison. Open it with d2flops.compare.")
    if interrupted:
        raise Interrupted(DatasetReport(first))
    return DatasetReport(first)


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
) -> Comparison:
    """Count models on the same images in the same mode, as `d2flops compare` does.

    Each of `models` is what `count` takes, or a report that it or `analyze` returned. The
    differences are from the first. `count` describes the settings.
    """
    # A name is iterable too, and so is an `nn.Sequential`.
    if isinstance(models, str) or callable(models) or not isinstance(models, Iterable):
        raise InputError("A comparison takes two or more models, in a list: compare([a, b]).")
    settings, listed = Settings.among(locals()), list(models)
    require_several(listed)
    reports, interrupted, layout = cost_reports(listed, settings)
    if interrupted:
        raise Interrupted(Comparison(ComparisonData(reports)))
    return Comparison(ComparisonData(reports, layout))


def require_several(models: Sequence[Any]) -> None:
    """One saved report will do, since it may be a whole comparison."""
    if len(models) < 2 and not (models and is_saved_report(as_model(models[0]).source)):
        raise InputError("A comparison needs two or more models or reports.")


def cost_reports(
    given: Sequence[Any],
    settings: Settings,
    world: World | None = None,
    terminal: TextIO | None = None,
) -> Reports:
    """A report for each model, read or counted. `terminal` is where progress shows."""
    finished = [_finished_reports(model) for model in given]
    to_count = [as_model(model) for model, found in zip(given, finished, strict=True) if not found]
    counted = Reports([])
    if to_count:
        from d2flops.passes.several import count_plans
        from d2flops.planning.plan import planned

        world = world or World()
        planning = planned(to_count, settings, world, is_a_comparison=len(given) > 1)
        counted = count_plans(planning, world, terminal)
    else:
        refuse_counting_settings(settings)
    if len(finished) == 1 and finished[0]:
        return finished[0]  # with its layout, if it is a table
    reports: list[ReportData] = []
    for found in finished:
        reports += found.reports if found else [counted.reports.pop(0)]
        if counted.interrupted and not counted.reports:
            break
    return Reports(reports, counted.interrupted)


def _finished_reports(model: Any) -> Reports | None:
    """None for a model that has yet to be counted."""
    if isinstance(model, CostReport):
        return Reports([report_from_dict(model.to_dict())])
    model = as_model(model)
    return saved_reports(model) if is_saved_report(model.source) else None
