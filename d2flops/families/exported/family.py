"""Loading a `.pt2` or TorchScript file, and recognising a model that was loaded from one."""

import os
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn

from d2flops.errors import InputError, explained
from d2flops.families.exported import files
from d2flops.families.exported.modules import FrozenScript, weights_among_constants
from d2flops.families.exported.program import Program
from d2flops.families.exported.subject import ProgramSubject, ScriptSubject
from d2flops.families.family import BuildOptions, Family, no_published_weights
from d2flops.families.subject import Subject
from d2flops.torch_utils import private


class Exported(Family):
    """Each file holds a whole model. It is this family's under any prefix."""

    order = -10  # its files have suffixes, such as .pt, that other families claim

    def owns(self, name: str) -> bool:
        return files.is_deployed(name)

    def build(self, name: str, options: BuildOptions) -> nn.Module:
        path = Path(name).expanduser()
        files.refuse_if_torch_cannot_count(path)
        if options.pretrained:
            raise no_published_weights(name)
        if options.overrides:
            raise InputError(f"{name} is exported, so `overrides=` cannot change it.")
        if path.suffix.lower() == ".pt2" and not files.is_torchscript(path):
            return _load_program(path, options.trust_checkpoint)
        if not options.trust_checkpoint:
            raise InputError(
                f"{path} is TorchScript, which holds code. If you trust its author, pass "
                "`trust_checkpoint=True`."
            )
        advice = "It must be whole, and any custom operators must be imported by `setup=`."
        with explained(f"Cannot load the TorchScript file {path}", advice):
            import torchvision  # noqa: F401  (it registers NMS and ROI pooling)

            with path.open("rb") as file:
                return torch.jit.load(file, map_location=options.device())

    def adopt(self, model: nn.Module) -> Subject | None:
        if private.is_an_exported_module(model):
            return ProgramSubject(Program(model))
        if isinstance(model, torch.jit.ScriptModule):
            return ScriptSubject(FrozenScript(model) if weights_among_constants(model) else model)
        return None


def _load_program(path: Path, is_trusted: bool) -> nn.Module:
    import torchvision  # noqa: F401  (it registers NMS and ROI pooling)

    advice = "It must be whole, and from torch.export.save of a torch that is no newer than this."
    if not is_trusted:
        advice += " If it holds a pickled object, and you trust it, pass `trust_checkpoint=True`."
    safely = {} if is_trusted else {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1"}
    with explained(f"Cannot load the exported program {path}", advice):
        with patch.dict(os.environ, safely):
            return torch.export.load(str(path)).module()
