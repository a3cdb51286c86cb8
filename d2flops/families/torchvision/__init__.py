"""torchvision's detectors, segmenters and classifiers, named `torchvision:NAME`."""

from d2flops.families.torchvision.family import Torchvision

FAMILY = Torchvision()
