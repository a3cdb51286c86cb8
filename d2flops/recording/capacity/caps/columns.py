"""Remembers the values of a known first column that is joined to columns of unknown values.

Each row of an ROI operator's boxes starts with the index of its image. Heads read that column back
to tell the images apart, and every box would otherwise belong to every image.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from d2flops.costs.table import OperatorTable
from d2flops.recording.capacity.caps.facts import Facts

INFERENCES = OperatorTable()


class FirstColumn(NamedTuple):
    """A tensor is a matrix of this width, whose first column is known."""

    width: int
    values: Tensor


def _first_column(facts: Facts, matrix: Tensor) -> Tensor | None:
    if matrix.ndim != 2 or not matrix.shape[1]:
        return None
    if facts.taints.of(matrix) is None or not len(matrix):
        return matrix.detach()[:, 0]
    fact = facts.get(matrix, FirstColumn)
    if fact is None or matrix.shape[1] != fact.width or not matrix.is_contiguous():
        return None
    first_row, first_column = divmod(int(matrix.storage_offset()), fact.width)
    return None if first_column else fact.values[first_row : first_row + len(matrix)]


@INFERENCES.handles("cat")
def _joined(facts: Facts, name: str, args: list[Any]) -> Iterator[FirstColumn]:
    matrices, dim = args[:2]
    if any(m.ndim != 2 or m.dtype != matrices[0].dtype for m in matrices):
        return
    is_side_by_side = dim in (1, -1)
    columns = [_first_column(facts, m) for m in (matrices[:1] if is_side_by_side else matrices)]
    known = [column for column in columns if column is not None]
    if len(known) == len(columns):
        width = sum(m.shape[1] for m in matrices) if is_side_by_side else matrices[0].shape[1]
        yield FirstColumn(width, torch.cat(known))


def known_column(facts: Facts, matrix: Tensor, index: Any) -> Tensor | None:
    """`matrix[index]`, if that is written `[:, 0]` or `[:, [0]]`, and is known."""
    if type(index) is not tuple or len(index) != 2 or not facts.get(matrix, FirstColumn):
        return None
    rows, columns = index
    is_listed = type(columns) is list and len(columns) == 1
    number = columns[0] if is_listed else columns
    takes_all_rows = type(rows) is slice and rows.start is rows.stop is rows.step is None
    if not takes_all_rows or type(number) is not int or number:
        return None
    column = _first_column(facts, matrix)
    return column[:, None].clone() if is_listed and column is not None else column
