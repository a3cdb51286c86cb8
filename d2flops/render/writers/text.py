"""A document as plain text, or in colour for a terminal."""

import io

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from d2flops.render.document import Document, Table, one_line

_UNWRAPPED = 1000


def draw(parts: list[RenderableType], width: int | None = None) -> str:
    """Draw in colour for a terminal of this `width`. Without one, sentences stay on one line."""
    is_terminal = width is not None
    console = Console(
        file=(buffer := io.StringIO()),
        width=width or _UNWRAPPED,
        force_terminal=is_terminal,
        force_jupyter=False,
        highlight=False,
    )
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, Text) and not is_terminal)
    return "".join(line.rstrip() + "\n" for line in buffer.getvalue().splitlines())


def styled(text: str, style: str = "") -> Text:
    """Text that rich will not read as markup."""
    return Text(one_line(text), style)


def labelled_grid(lines: list[tuple[str, str]]) -> RichTable:
    grid = RichTable.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, text in lines:
        grid.add_row(styled(name), styled(text))
    return grid


def rich_table(table: Table) -> RichTable:
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, column in enumerate(table.columns):
        if position in table.text_columns:
            drawn.add_column(styled(column), overflow="fold")
        else:
            drawn.add_column(styled(column), justify="right", no_wrap=True)
    for row in table.rows:
        drawn.add_row(*(styled("  " * cell.indent + cell.text) for cell in row))
    return drawn


def as_text(document: Document, width: int | None = None) -> str:
    parts: list[RenderableType] = [styled(document.title, "bold"), styled(document.subtitle), ""]
    for table in document.tables:
        parts += [rich_table(table), *([styled(table.note)] if table.note else []), ""]
    parts.append(labelled_grid(document.footer))
    if document.warnings:
        parts.append("")
    parts += [styled(f"! {warning}", "yellow") for warning in document.warnings]
    return draw(parts, width)
