"""The formulas that price operators, as pure functions of shapes. Nothing here imports torch.

A formula takes a `Record` of a call and yields its `Cost`s (`record.py`). Each file of formulas
enters them in `FORMULAS` (`table.py`) by operator name. `free.py` lists what costs nothing.
"""

# ruff: noqa: F401
# Importing a module of formulas adds them to the table.
from d2flops.costs import attention, convolution, einsum, non_contractions, products, recurrent
from d2flops.costs.record import Cost, CountedOp, Record, Shape, Unpriceable
from d2flops.costs.table import FORMULAS, Formula
