"""Building a model whose constructor runs a kernel that needs a GPU or an unbuilt extension.

Constructors do that to learn their layers' sizes, so zeros of the right shape will do.
"""

import inspect
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from d2flops.guard.interception import autograd_functions, intercept_functions, takes_context
from d2flops.recording.capacity.meta_kernels import OUTPUT_SHAPES
from d2flops.torch_utils import rules

Built = TypeVar("Built")


def with_known_kernels(build: Callable[[], Built]) -> Built:
    """Return `build()`. If it fails in a kernel whose shapes are known, build again without it."""
    try:
        return build()
    except Exception as error:
        # Only now are the project's files sure to be imported, and its functions to be found.
        known = (cls for cls in autograd_functions() if rules.function_name(cls) in OUTPUT_SHAPES)
        if not _passed_through(error, {inspect.unwrap(cls.forward).__code__ for cls in known}):
            raise
    with intercept_functions(_zeros, lambda cls, backward, args: backward(*args)):
        return build()


def _passed_through(error: BaseException | None, codes: set[Any]) -> bool:
    while error is not None:
        if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
            return True
        error = error.__cause__
    return False


def _zeros(cls: Any, forward: Callable[..., Any], args: Any) -> Any:
    if (name := rules.function_name(cls)) not in OUTPUT_SHAPES:
        return forward(*args)
    inputs = rules.in_signature_order(cls.forward, args, {})[takes_context(cls) :]
    return inputs[0].new_zeros(OUTPUT_SHAPES[name](*inputs))
