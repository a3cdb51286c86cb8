"""Counting one model after another, as a comparison, a sweep and a table do."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import TextIO

from d2flops.guard.randomness import same_randomness_after
from d2flops.parallel.distributed import World
from d2flops.passes.cost_report import cost_report, require_images
from d2flops.passes.latency.latency_pass import add_latencies
from d2flops.passes.pipeline import Pipeline
from d2flops.planning.plan import Plan, planned
from d2flops.planning.rows import TableRow, naming_row
from d2flops.planning.saved import Reports
from d2flops.results.cost_data import ReportData


@contextmanager
def each_planned_alone(rows: list[TableRow], world: World) -> Iterator[list[Plan]]:
    """Each row gets its own data and mode. All are built before any is counted."""
    with ExitStack() as stack:
        plans = []
        for row in rows:
            with naming_row(row.place):
                planning = planned(
                    [row.model], row.settings, world, is_a_comparison=row.shares_its_setup
                )
                (plan,) = stack.enter_context(planning)
                require_images(plan)
            plans.append(replace(plan, place=row.place))
        yield plans


def count_plans(
    planning: AbstractContextManager[list[Plan]],
    world: World,
    terminal: TextIO | None,
    after_each: Callable[[ReportData], None] = lambda _: None,
) -> Reports:
    """Latencies are added last, so that the models can take turns."""
    reports, pipeline = [], Pipeline(world, terminal)
    try:
        with same_randomness_after(), planning as plans:
            for plan in plans:
                with naming_row(plan.place):
                    reports.append(cost_report(plan, pipeline))
                if pipeline.interrupted:
                    break
                after_each(reports[-1])
            if not pipeline.interrupted:
                add_latencies(reports, plans, pipeline)
    except KeyboardInterrupt:
        if not reports:
            raise
        return Reports(reports, interrupted=True)
    return Reports(reports, pipeline.interrupted)
