"""Building a model that is named `file.py:function` or `package.module:function`."""

import inspect

from torch import nn

from d2flops.errors import InputError, explained
from d2flops.families.family import BuildOptions, Family, no_published_weights
from d2flops.families.importing.user_code import find_function
from d2flops.torch_utils.devices import kept_on


class Functions(Family):
    """Any function that returns a model. The model's own family then adopts it."""

    order = 50  # after the families that have a colon in names of their own

    def owns(self, name: str) -> bool:
        place, _, function = name.rpartition(":")
        return bool(place) and function.isidentifier()

    def build(self, name: str, options: BuildOptions) -> nn.Module:
        if options.pretrained:
            raise no_published_weights(name)
        hint = " If it is meant as a family's prefix, check its spelling."
        function, keywords = find_function(name, hint), options.keywords()
        if isinstance(function, nn.Module):
            raise InputError(f"{name} is a model. Name a function that returns it.")
        with explained(f"Cannot call {name}", "`overrides=` gives arguments.", only=TypeError):
            inspect.signature(function).bind(**keywords)
        with kept_on(options.device()):
            model = function(**keywords)
        if not isinstance(model, nn.Module):
            raise InputError(f"{name} returned a {type(model).__name__}. Return a torch.nn.Module.")
        return model
