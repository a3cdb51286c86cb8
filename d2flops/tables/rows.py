"""The rows of a table or of a sweep. Each is one model with settings of its own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from d2flops.parallel.distributed import World
from d2flops.planning.failures import naming_row
from d2flops.settings import Model, Settings

if TYPE_CHECKING:
    from d2flops.planning.plan import Plan

MOST_ROWS = 100


class TableRow(NamedTuple):
    """A row's figures are those of its model, counted alone."""

    model: Model
    settings: Settings
    #: What an error calls the row.
    name: str
    #: Its setup is the whole table's, which leaves the defaults of a library's baseline alone.
    shares_its_setup: bool = False


@contextmanager
def planned_rows(rows: list[TableRow], world: World | None = None) -> "Iterator[list[Plan]]":
    """Plan each row with its own data and mode. All are built before any is counted."""
    from d2flops.passes.cost_report import require_images  # these import torch
    from d2flops.planning.plan import planned

    with ExitStack() as stack:
        plans = []
        for model, settings, name, shares_its_setup in rows:
            with naming_row(name):
                planning = planned([model], settings, world, is_comparison=shares_its_setup)
                (plan,) = stack.enter_context(planning)
                require_images(plan)
            plans.append(replace(plan, row_name=name))
        yield plans
