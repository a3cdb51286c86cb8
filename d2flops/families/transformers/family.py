"""Building a model of transformers, and choosing the subject that knows its inputs."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from d2flops.errors import InputError, explained, first_line, require
from d2flops.families.checkpoints.loading import weights_after_loading
from d2flops.families.family import BuildOptions, Family, building
from d2flops.families.subject import Subject
from d2flops.families.transformers import segmenters, text_models
from d2flops.families.transformers.config import library_class, model_class, read_config
from d2flops.families.transformers.hub import Repository, has_weights_here, hub_closed, pretrained
from d2flops.families.transformers.subject import TransformersSubject, arguments_of
from d2flops.results.method import Weights

_COST_NEEDS_WEIGHTS = (
    "This model's trained weights may turn its attention masks off, which lowers its cost. Ask for "
    "pretrained weights to count that."
)


def _subject(model: Any, repository: Repository) -> TransformersSubject:
    """Choose by the arguments of `forward`, so that a new model of a known kind needs no code."""
    arguments, config = arguments_of(model), model.config
    reads_text = {"pixel_values", "input_ids"} <= arguments
    kinds = {
        text_models.GroundingDinoSubject: reads_text and hasattr(config, "max_text_len"),
        text_models.OwlSubject: reads_text and config.model_type.startswith("owl"),
        text_models.Sam3Subject: reads_text and {"vision_embeds", "input_boxes"} <= arguments,
        text_models.OmDetSubject: "classes_input_ids" in arguments,
        segmenters.OneFormerSubject: "task_inputs" in arguments,
        segmenters.SamSubject: "input_points" in arguments,
        segmenters.EomtSubject: {"pixel_values", "patch_offsets"} <= arguments,
    }
    cls = next((cls for cls, matches in kinds.items() if matches), TransformersSubject)
    return cls(model, repository)


class Transformers(Family):
    """The image models of Hugging Face's hub, or of a folder in its layout."""

    prefix = "hf"
    libraries = ("transformers",)

    def owns(self, name: str) -> bool:
        return os.path.isfile(os.path.join(os.path.expanduser(name), "config.json"))

    def build(self, name: str, options: BuildOptions) -> Subject:
        require("transformers", f"hf:{name}", "Run `pip install transformers timm`.")
        folder = Path(name).expanduser()
        if not folder.is_dir() and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
            raise InputError(f"There is no folder {name}. Check the path after hf:.")
        source = str(folder) if folder.is_dir() else name
        config = read_config(source, options.keywords())
        cls, repository = model_class(config), Repository(source, may_download=not folder.is_dir())
        has_weights = has_weights_here(source) or (options.pretrained and not folder.is_dir())
        # EoMT's weights say whether it still masks its attention, which changes its cost.
        cost_needs_weights = config.model_type.startswith("eomt") and not options.structure_only
        needs_weights = options.needs_values or options.pretrained or cost_needs_weights
        if not has_weights or options.weights or not needs_weights:
            subject = _subject(_from_config(cls, config, source, options), repository)
            if not (has_weights or folder.is_dir()):
                why = "they are not downloaded unless you ask for pretrained weights"
                subject.weights = Weights(why_random=why)
        else:
            errors = (OSError, ValueError, RuntimeError)
            with explained(f"Cannot load the weights of hf:{source}", only=errors):
                model, missing, left_over = pretrained(
                    cls, source, config, local_files_only=not options.pretrained
                )
            subject = _subject(model, repository)
            subject.weights = weights_after_loading(model, source, missing, left_over)
        if config.architectures and cls.__name__ not in config.architectures:
            named = config.architectures[0]
            subject.notes = [f"The config names {named}, but {cls.__name__} is what was counted."]
        if cost_needs_weights and not (has_weights or options.weights or folder.is_dir()):
            subject.notes = [*subject.notes, _COST_NEEDS_WEIGHTS]
        return subject

    def adopt(self, model: nn.Module) -> Subject | None:
        if library_class(model) is None or not hasattr(getattr(model, "config", 0), "model_type"):
            return None
        return _subject(model, Repository(getattr(model.config, "name_or_path", "") or ""))


def _from_config(cls: Any, config: Any, source: str, options: BuildOptions) -> nn.Module:
    try:
        with building(options), hub_closed():
            return cls(config)
    except Exception as error:
        raise InputError(
            f"Cannot build hf:{source}: {cls.__name__} fails on this config with "
            f"{type(error).__name__}: {first_line(error).rstrip('.')}. Check its values."
        ) from error
