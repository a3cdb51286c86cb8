"""What makes a comparison into a paper's table. docs/json.md describes each field."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from d2flops.errors import InputError

#: One of the user's own. It is text wherever a number would lose its spelling, as 41.20 would.
Value = int | float | str

#: A label cannot be escaped, so it may hold nothing that TeX would act on.
LATEX_LABEL = re.compile(r"[A-Za-z0-9:._-]*")


@dataclass(frozen=True)
class TableLayout:
    """Each list but `columns` has an item for each report."""

    columns: list[str]
    #: The user's own, by column.
    values: list[dict[str, Value]]
    caption: str = ""
    #: The key that a sweep varies, and its value in each row.
    swept_key: str | None = None
    swept_values: list[str] = field(default_factory=list)
    #: How many more rows an interrupted run was to have.
    missing_rows: int = 0
    latex_label: str = ""

    def only_rows(self, kept: Sequence[int]) -> "TableLayout":
        """A position may be repeated, for a row that gives several reports."""
        return replace(
            self,
            values=[self.values[at] for at in kept],
            swept_values=[self.swept_values[at] for at in kept] if self.swept_key else [],
            missing_rows=len(self.values) - len(set(kept)),
        )


def layout_from_dict(saved: Any, reports: int, name: str) -> TableLayout:
    """`name` is what an error calls the file."""
    try:
        layout = TableLayout(
            columns=list(map(str, saved["columns"])),
            values=[{key: _value(value) for key, value in row.items()} for row in saved["values"]],
            caption=str(saved["caption"]),
            swept_key=str(saved["swept_key"]) if saved["swept_key"] else None,
            swept_values=list(map(str, saved["swept_values"])),
            missing_rows=int(saved["missing_rows"]),
            latex_label=str(saved["latex_label"]),
        )
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise _damaged(name) from error
    if len(layout.values) != reports or (layout.swept_key and len(layout.swept_values) != reports):
        raise _damaged(name)
    if not LATEX_LABEL.fullmatch(layout.latex_label):
        raise _damaged(name)
    return layout


def _value(value: Any) -> Value:
    return value if isinstance(value, int | float) else str(value)


def _damaged(name: str) -> InputError:
    return InputError(f'{name} is damaged under "table". Make it again, or remove that key.')
