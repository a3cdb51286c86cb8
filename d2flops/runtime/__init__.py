"""Running someone else's model without harming it. Both recorders stand on this."""

import re

import torch

from d2flops.errors import MissingDependencyError

_OLDEST_TORCH = (2, 4)

# On older ones capacity mode gives wrong figures. All code that runs a model imports this package.
if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST_TORCH:
    raise MissingDependencyError(
        f"d2flops needs torch {'.'.join(map(str, _OLDEST_TORCH))} or later, and this is torch "
        f"{torch.__version__}. Upgrade it, and then reinstall what was compiled against it."
    )
