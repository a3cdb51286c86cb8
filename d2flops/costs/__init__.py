"""Records of calls, and the pure functions of shapes that price them. No torch here."""

# Importing a module of formulas adds them to the table.
from d2flops.costs import attention, convolution, einsum, non_contractions, products, recurrent
from d2flops.costs.record import Cost, CountedOp, Record, Shape, Unpriceable
from d2flops.costs.table import FORMULAS, Formula

__all__ = [
    "FORMULAS",
    "CountedOp",
    "Cost",
    "Formula",
    "Record",
    "Shape",
    "Unpriceable",
    "attention",
    "convolution",
    "einsum",
    "non_contractions",
    "products",
    "recurrent",
]
