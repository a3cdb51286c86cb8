"""timm's image models, named `timm:NAME`."""

from d2flops.families.timm.family import FAMILY

__all__ = ["FAMILY"]
