"""A model's tree of modules: names, parameters, and which part of a detector each belongs to."""

import re
from functools import cache

from torch import nn

from d2flops.anatomy import Anatomy, ancestors
from d2flops.results.cost_data import Row
from d2flops.runtime.wrappers import bare_names

# The first layout whose backbone exists applies: (backbone, neck). The rest is the head.
_LAYOUTS = [
    # detectron2 and torchvision put the pyramid around the backbone.
    (r"backbone\.(bottom_up|net|body)", r"backbone"),
    (r"backbone\.features", r"backbone\.extra"),
    # transformers
    (r"(model\.)?pixel_level_module\.encoder", r"(model\.)?pixel_level_module"),
    (r"(model\.)?backbone", r"(model\.)?(neck|fpn|encoder|(encoder_)?input_proj(ection)?)"),
]
_ROI_HEAD = re.compile(r"(.*\.)?roi_heads?\.(box_(head|predictor)(\.\d+)?|(mask|keypoint)_head)")
_CLASSIFIER_HEAD = re.compile(r"fc|classifier|heads?(_dist)?")


class Structure:
    def __init__(self, model: nn.Module) -> None:
        self.names = [name for name, _ in model.named_modules()]
        self.lineage = cache(ancestors)
        first_names = {id(module): name for name, module in model.named_modules()}
        every = dict(model.named_modules(remove_duplicate=False))
        self.aliases = {name: first_names[id(module)] for name, module in every.items()}
        bare = bare_names(model)
        for name, bare_name in bare.items():
            self.aliases.setdefault(bare_name, self.aliases[name])
        self.aliases = {alias: name for alias, name in self.aliases.items() if alias != name}
        self.part_of = _parts({name: bare[name] for name in self.names})
        self.anatomy = Anatomy(
            box_heads=[n for n in bare.values() if _ROI_HEAD.fullmatch(n)], known_inputs=["sem_seg"]
        )
        self._model = model
        self._parameters: dict[str, tuple[int, bool]] = {}

    def count_parameters(self) -> None:
        """Call after a forward pass, which gives lazy parameters their sizes."""
        self._parameters = self._parameters or {
            name: (0 if nn.parameter.is_lazy(weight) else weight.numel(), weight.requires_grad)
            for name, weight in self._model.named_parameters()
        }

    def rows(self) -> tuple[dict[str, Row], dict[str, Row]]:
        """Rows for the modules and for the parts, with their parameters filled in."""
        modules = {name: Row() for name in self.names}
        present = set(self.part_of.values())
        parts: dict[str, Row] = {
            part: Row() for part in ("backbone", "neck", "head") if part in present
        }
        self.count_parameters()
        for name, (size, trainable) in self._parameters.items():
            owner = name.rpartition(".")[0]
            rows = [modules[above] for above in ancestors(owner) if above in modules]
            for row in rows + ([parts[self.part_of[owner]]] if owner in self.part_of else []):
                row.parameters += size
                row.trainable_parameters += size * trainable
        return modules, parts


def _parts(bare_names: dict[str, str]) -> dict[str, str]:
    def within(pattern: str, name: str) -> bool:
        return re.match(rf"({pattern})(\.|$)", name) is not None

    names = bare_names.values()
    for backbone, neck in _LAYOUTS:
        if any(within(backbone, name) for name in names):
            return {
                name: "backbone"
                if within(backbone, bare)
                else "neck"
                if within(neck, bare)
                else "head"
                for name, bare in bare_names.items()
            }
    if len(set(names)) > 3 and any(map(_CLASSIFIER_HEAD.fullmatch, names)):
        return {
            name: "head" if within(_CLASSIFIER_HEAD.pattern, bare) else "backbone"
            for name, bare in bare_names.items()
        }
    return {}
