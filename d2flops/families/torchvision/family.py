"""Building `torchvision:NAME`, and recognising torchvision's detectors."""

import inspect

from torch import nn

from d2flops.errors import InputError, UnknownNameError, explained, suggestion
from d2flops.families.family import BuildOptions, Family, building
from d2flops.families.importing.user_code import keywords_of
from d2flops.families.recipes import Recipe
from d2flops.families.savings import checkpointing
from d2flops.families.subject import Subject
from d2flops.families.torchvision.recipe import as_trained, builders_recipe, notes_on_freezing
from d2flops.families.torchvision.subject import TorchvisionDetector, WithPreset
from d2flops.results.method import Weights


def _is_detector(model: nn.Module) -> bool:
    bases = type(getattr(model, "transform", None)).__mro__
    return any(cls.__name__ == "GeneralizedRCNNTransform" for cls in bases)


class Torchvision(Family):
    """torchvision's classifiers, detectors and segmenters."""

    prefix = "torchvision"
    libraries = ("torchvision",)

    def build(self, name: str, options: BuildOptions) -> Subject:
        from torchvision import models

        tasks = (models, models.detection, models.segmentation)
        known = [known_name for task in tasks for known_name in models.list_models(task)]
        if name.lower() not in known:
            if name.lower() in models.list_models():
                module = models.get_model_builder(name).__module__
                raise InputError(
                    f"{name} is no model of one image. Name it as {module}:{name}, and describe "
                    "its arguments in `inputs=`."
                )
            hint = suggestion(name, known) or " torchvision.models.list_models() has the names."
            raise UnknownNameError(f"torchvision has no image model {name!r}.{hint}")
        builder, published = models.get_model_builder(name), models.get_model_weights(name)
        weights = getattr(published, "IMAGENET1K_V1", published.DEFAULT)
        keywords = {"weights": weights if options.pretrained else None}
        if "weights_backbone" in inspect.signature(builder).parameters:
            keywords["weights_backbone"] = None
        with explained(f"Cannot build torchvision's {name}", only=(TypeError, ValueError, OSError)):
            with building(options), as_trained(builder, options.keywords()):
                model = builder(**{**keywords, **options.keywords()})
        taken = keywords_of(builder) | keywords_of(type(model))
        for key in options.overrides:
            if key not in taken:  # a detector swallows keywords that it does not know
                hint = suggestion(key, taken)
                raise UnknownNameError(f"{builder.__name__} takes no {key!r}.{hint}")
        if _is_detector(model):
            detector = TorchvisionDetector(model)
            detector.notes = notes_on_freezing(model, options.training)
            detector.own_recipe = builders_recipe(builder, options.keywords(), model)
            subject: Subject = detector
        else:
            side = getattr(model, "image_size", None)  # the only size that a ViT takes
            sizes = {"crop_size": side, "resize_size": side} if side else {}
            recipe = Recipe(savings=checkpointing(type(model), options.keywords()))
            subject = WithPreset(model, weights.transforms(**sizes), recipe)
        if options.pretrained:
            subject.weights = Weights(str(weights), trained=True)
        return subject

    def adopt(self, model: nn.Module) -> Subject | None:
        return TorchvisionDetector(model) if _is_detector(model) else None
