"""What MODEL may name."""

from pathlib import Path

from d2flops.errors import InputError, suggestion
from d2flops.sources.models.detectron2_config import SUFFIXES, zoo_folder
from d2flops.sources.models.detectron2_models import INSTALL, Detectron2Subject, load_detectron2
from d2flops.sources.models.subject import ModelOptions, Subject
from d2flops.sources.models.timm_models import load_timm
from d2flops.sources.models.torchvision_models import load_torchvision
from d2flops.sources.models.transformers_models import load_transformers
from d2flops.sources.models.user_code import load_from_function
from d2flops.sources.models.weights import load_weights
from d2flops.sources.seeding import seed_everything

_LIBRARIES = {"torchvision": load_torchvision, "timm": load_timm, "hf": load_transformers}


def load_subject(name: str, options: ModelOptions) -> Subject:
    """Build the model on the CPU, and load its weights."""
    library, _, rest = name.partition(":")
    if options.weights is not None and not options.weights.is_file():
        raise InputError(f"There is no checkpoint file {options.weights}. Check the path.")
    if ":" in name and not Path(name).exists() and Path(name).suffix.lower() not in SUFFIXES:
        seed_everything(options.seed or 0)
        load = _LIBRARIES.get(library)
        subject = load(rest, options) if load else load_from_function(name, options)
        subject.seed = options.seed or 0
    else:
        subject = load_detectron2(_config_path(name), options)
    subject.name = name
    if options.weights is not None:
        is_detectron2 = isinstance(subject, Detectron2Subject)
        subject.weights = load_weights(
            subject.model, options.weights, options.trust_checkpoint, is_detectron2
        )
    return subject


def _config_path(name: str) -> Path:
    path, zoo = Path(name).expanduser(), zoo_folder()
    if path.is_file():
        if path.suffix.lower() not in SUFFIXES:
            raise InputError(
                f"{name} is not a config: MODEL takes a .yaml or .py file, and a checkpoint goes "
                "after --weights."
            )
        return path
    if zoo is None:
        hint = "" if path.suffix.lower() in SUFFIXES else f" A zoo name needs detectron2. {INSTALL}"
        raise InputError(f"There is no config file {name}. Check the path.{hint}")
    for suffix in ("", *SUFFIXES):
        if (zoo / (name + suffix)).is_file():
            return zoo / (name + suffix)
    names = {
        config.relative_to(zoo).with_suffix("").as_posix()
        for config in zoo.rglob("*")
        if config.suffix in SUFFIXES
    }
    hint = suggestion(name, names) if path.suffix.lower() not in SUFFIXES else ""
    raise InputError(
        f"There is no config file or zoo model {name}."
        + (hint or " Check the path; `d2flops analyze --help` lists what MODEL may be.")
    )
