"""Models of no known library, and the `file.py:function` names that build them."""

from d2flops.families.plain.family import Functions

FAMILY = Functions()
