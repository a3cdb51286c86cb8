"""Helpers over torch that know nothing of counting: devices, operators and its private APIs."""

import torch

from d2flops.errors import MissingDependencyError

# On older ones capacity mode gives wrong figures. All code that runs a model imports this package.
if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 4):
    raise MissingDependencyError(
        f"d2flops needs torch 2.4 or later, and this is torch {torch.__version__}. "
        "Upgrade it, and then reinstall what was compiled against it."
    )
