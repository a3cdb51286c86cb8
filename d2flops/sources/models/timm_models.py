"""`timm:NAME`."""

import torch
from PIL import Image
from torch import nn

from d2flops.errors import InputError, UnknownNameError, first_line, suggestion
from d2flops.sources.data.pictures import Size
from d2flops.sources.models.subject import ModelOptions, Subject, building, require
from d2flops.sources.models.weights import Weights


class TimmSubject(Subject):
    def __init__(self, model: nn.Module) -> None:
        from timm import data

        super().__init__(model)
        settings = data.resolve_model_data_config(model)
        built_for = getattr(getattr(model, "patch_embed", None), "img_size", None)
        self._size: Size = tuple(built_for or settings["input_size"][1:])  # type: ignore[assignment]
        self._settings = settings | {"input_size": (3, *self._size)}

    def input_size(self, original: Size) -> Size:
        return self._size

    def prepare(self, image: Image.Image) -> torch.Tensor:
        from timm import data

        exact = (
            {"input_size": (3, *self.shape), "crop_pct": 1.0, "crop_mode": "squash"}
            if self.shape
            else {}
        )
        return data.create_transform(**self._settings | exact)(image)


def load_timm(name: str, options: ModelOptions) -> Subject:
    timm = require("timm", f"timm:{name}", "Run `pip install timm`.")
    if not timm.is_model(name):
        hint = suggestion(name, timm.list_models()) or " timm.list_models() has the names."
        raise UnknownNameError(f"timm has no model {name!r}.{hint}")
    try:
        with building(options):
            model = timm.create_model(name, pretrained=options.pretrained, **options.keywords())
    except (TypeError, ValueError, RuntimeError, OSError) as error:
        raise InputError(f"Cannot build timm's {name}: {first_line(error)}.") from error
    subject = TimmSubject(model)
    if options.pretrained:
        subject.weights = Weights(f"timm's published weights for {name}", trained=True)
    return subject
