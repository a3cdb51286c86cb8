"""detectron2's models: yacs and LazyConfig files, its zoo, and models with its inputs."""

from d2flops.families.detectron2.family import Detectron2

FAMILY = Detectron2()
