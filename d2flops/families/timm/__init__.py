"""timm's image models, named `timm:NAME`."""

from d2flops.families.timm.family import Timm

FAMILY = Timm()
