"""The counts that `tools/analyze_model.py` prints."""

from dataclasses import replace
from typing import NamedTuple

from torch import nn

from d2flops.families.importing.stubs import stubbed
from d2flops.passes.cost_report import cost_report
from d2flops.passes.pipeline import Pipeline
from d2flops.planning.plan import Plan, planned
from d2flops.planning.subjects import load_subject
from d2flops.results.cost_data import ReportData
from d2flops.results.method import ModeReason
from d2flops.results.notes import HarmlessRandomHeads, RandomHeads
from d2flops.settings import Model, Settings
from d2flops.torch_utils.devices import DeviceChoice


class ToolCounts(NamedTuple):
    """The built model, and whichever counts were needed."""

    model: nn.Module
    report: ReportData | None = None
    #: Given where random weights make the measured figure doubtful.
    at_capacity: ReportData | None = None


def structure_only(model: Model, settings: Settings) -> ToolCounts:
    """Needs neither data nor weights."""
    with stubbed(model.stubs):
        subject = load_subject(model, settings, DeviceChoice("cpu"), structure_only=True)
    return ToolCounts(subject.model)


def count_on_own_data(
    model: Model, settings: Settings, pipeline: Pipeline, adds_capacity: bool
) -> ToolCounts:
    """Unlike `count`, this fails if the config's dataset is missing, as detectron2's tool does."""
    with planned([model], settings, pipeline.world, needs_own_data=True) as (plan,):
        return _count(plan, pipeline, adds_capacity)


def _count(plan: Plan, pipeline: Pipeline, adds_capacity: bool) -> ToolCounts:
    if plan.mode == "measured":
        plan = replace(plan, reason=ModeReason.TOOL_DEFAULT)
    data, at_capacity = cost_report(plan, pipeline), None
    if plan.mode == "measured" and not plan.subject.weights.trained and not data.partial:
        if not any(isinstance(note, RandomHeads) for note in data.notes):
            data.notes.append(HarmlessRandomHeads())
        if adds_capacity and not pipeline.interrupted:
            at_capacity = pipeline.try_count(replace(plan, mode="capacity"), "Counting at capacity")
    return ToolCounts(plan.subject.model, data, at_capacity)
