"""Models that were exported for deployment: `torch.export` programs and TorchScript."""

from d2flops.families.exported.family import Exported

FAMILY = Exported()
