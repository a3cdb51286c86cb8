"""A model's tree of modules: names, parameters, and which part of a detector each belongs to."""

from functools import cache

from torch import nn

from d2flops.anatomy import OTHER, Anatomy, ancestors
from d2flops.errors import InputError
from d2flops.passes.cost.parameter_sizes import ParameterSize, parameter_sizes
from d2flops.results.cost_data import Row
from d2flops.torch_utils.wrappers import bare_names


class Structure:
    """The names of the rows that a report on this model has, and the parameters in each."""

    def __init__(self, model: nn.Module, anatomy: Anatomy) -> None:
        self.names = [name for name, _ in model.named_modules()]
        self.ancestors = cache(ancestors)
        bare = bare_names(model)
        #: Other names of a module: under a second parent, and without the wrappers.
        self.aliases = _aliases(model, bare)
        #: Each module's part. Empty for a model that has no parts.
        self.part_of = _parts(bare, anatomy)
        present = set(map(self.part_of.get, self.names))
        listed = [*(part for part in anatomy.parts if part != OTHER), OTHER]
        self._part_names = [part for part in listed if part in present]
        self._model = model
        self._parameters: list[ParameterSize] = []

    def count_parameters(self) -> None:
        """Count the parameters once. A forward pass must come first, to size the lazy ones."""
        self._parameters = self._parameters or list(parameter_sizes(self._model))

    def rows(self) -> tuple[dict[str, Row], dict[str, Row]]:
        """Rows for the modules and for the parts, with their parameters filled in."""
        modules = {name: Row() for name in self.names}
        parts = {part: Row() for part in self._part_names}
        self.count_parameters()
        for owner, size, trainable in self._parameters:
            rows = [modules[above] for above in ancestors(owner) if above in modules]
            for row in rows + ([parts[self.part_of[owner]]] if owner in self.part_of else []):
                row.parameters += size
                row.trainable_parameters += size if trainable else 0
        return modules, parts


def _aliases(model: nn.Module, bare: dict[str, str]) -> dict[str, str]:
    first_names = {id(module): name for name, module in model.named_modules()}
    every = model.named_modules(remove_duplicate=False)
    aliases = {name: first_names[id(module)] for name, module in every}
    for name, bare_name in bare.items():
        aliases.setdefault(bare_name, aliases[name])
    return {alias: name for alias, name in aliases.items() if alias != name}


def _parts(bare: dict[str, str], anatomy: Anatomy) -> dict[str, str]:
    """Each module's part. `bare` maps a module's name to its name without wrappers."""
    named = {module: part for part, modules in anatomy.parts.items() for module in modules}
    if unknown := sorted({*named, *anatomy.box_heads} - set(bare.values())):
        raise InputError(f"The anatomy names {unknown[0]!r}, but the model has no such module.")
    if not named:
        return {}
    return {
        name: next((named[above] for above in ancestors(bare_name) if above in named), OTHER)
        for name, bare_name in bare.items()
    }
