"""Running the user's `setup` functions, which register a project's datasets, classes and keys.

What a setup does to a library's global defaults is kept for its own model, and reaches no other.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from d2flops.errors import InputError
from d2flops.families.importing import user_code
from d2flops.families.registry import add_families_in, libraries_as_set_up_by
from d2flops.settings import Code, Model, name_of

# What each function returned. It runs only once, since registering a name twice is an error.
_already_run: dict[Callable[..., Any], Any] = {}
# The names of the modules that each package or function was the first to import.
_imported_by: defaultdict[Hashable, set[str]] = defaultdict(set)


@dataclass
class Setups:
    """What a model's setup functions have left for its family."""

    #: The functions that take a config. Each edits it, or returns one to take values from.
    config_hooks: list[Callable[[Any], Any]] = field(default_factory=list)
    #: The packages and functions whose changes to a library's defaults apply to this model.
    owners: list[Hashable] = field(default_factory=list)

    def modules(self) -> list[ModuleType]:
        """The modules of the setups' own packages, and those that they have imported so far."""
        imported = {name for owner in self.owners for name in _imported_by[owner]}
        return [
            module
            for name, module in list(sys.modules.items())
            if name in imported or name.partition(".")[0] in self.owners
        ]


@contextmanager
def _noting_imports(owner: Hashable) -> Iterator[None]:
    before = set(sys.modules)
    yield
    _imported_by[owner] |= sys.modules.keys() - before


def run_setups(model: Model) -> Setups:
    """Import each project, and call each function that takes no config, once in this process."""
    setups = Setups()
    for setup in model.setup:
        setups.owners.append(_package_of(setup))
        with libraries_as_set_up_by(setups.owners), _noting_imports(setups.owners[-1]):
            if isinstance(setup, str) and ":" not in setup:  # it names only a module
                add_families_in(user_code.import_file_or_module(setup))
                continue
            function = user_code.find_function(setup) if isinstance(setup, str) else setup
        setups.owners.append(function)
        _call_or_keep(function, setups)
    return setups


def _package_of(setup: Code) -> str:
    if not isinstance(setup, str):
        return str(getattr(setup, "__module__", "")).partition(".")[0]
    place = setup.rpartition(":")[0] or setup
    return os.path.realpath(place) if place.endswith(".py") else place.partition(".")[0]


def _call_or_keep(function: Callable[..., Any], setups: Setups) -> None:
    """Call the function now, or keep it for the family if it takes a config."""
    first = next(iter(user_code.parameters_of(function)), None)
    if first is not None and first.name == "args" and first.default is first.empty:
        raise InputError(
            f"The setup {name_of(function)} takes a script's arguments. Name each function that "
            "it calls on the config, such as add_ours_config, in `setup=`."
        )
    if first is not None and (user_code.names_a_config(first) or first.default is first.empty):
        setups.config_hooks.append(_noting_imports(function)(function))
        return
    if function not in _already_run:
        with libraries_as_set_up_by(setups.owners), _noting_imports(function):
            _already_run[function] = function()
    if (returned := _already_run[function]) is not None:  # as a project's own `get_cfg` does
        setups.config_hooks.append(lambda _: returned)
