"""Building a model with random weights, where its config would download or read others."""

import inspect
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from d2flops.errors import InputError, first_line
from d2flops.families.building import no_published_weights
from d2flops.families.family import BuildOptions
from d2flops.families.mmdet.zoo import published_url
from d2flops.families.transformers.hub import hub_closed

_NAME_WEIGHTS = ("pretrained", "load_from", "teacher_ckpt", "checkpoint", "checkpoint_path")


def _is_pretrained(initialiser: Any) -> bool:
    """Some backbones, such as PVT, read its checkpoint themselves, and so it needs no type."""
    if not isinstance(initialiser, Mapping):
        return False
    kind = initialiser.get("type")
    return "checkpoint" in initialiser or "Pretrained" in str(getattr(kind, "__name__", kind))


def _clear_own_keys(node: MutableMapping[str, Any]) -> bool:
    """Whether it named any weights. Other initialisers stay, such as a classifier's prior."""
    found = [key for key in _NAME_WEIGHTS if isinstance(node.get(key), str | Path)]
    node.update(dict.fromkeys(found))
    if node.get("pretrained") is True:  # timm's and torchvision's
        found.append("pretrained")
        node["pretrained"] = False
    given = node.get("init_cfg")
    initialisers = given if isinstance(given, list | tuple) else [given]
    if any(map(_is_pretrained, initialisers)):
        found.append("init_cfg")
        node["init_cfg"] = [one for one in initialisers if not _is_pretrained(one)] or None
    return bool(found)


def clear_weights(node: Any, name: str = "") -> set[str]:
    """Take every checkpoint out of a config. Returns the keys of the mappings that had one."""
    if isinstance(node, list | tuple):
        return {found for item in node for found in clear_weights(item, name)}
    if not isinstance(node, MutableMapping):
        return set()
    own = {name} if _clear_own_keys(node) else set()
    return own.union(*(clear_weights(value, str(key)) for key, value in node.items()))


def initialise(model: Any, pretrained: set[str]) -> None:
    """Draw the weights that training would start from.

    The modules with a name in `pretrained` keep those of their constructors. Their own schemes are
    for training from scratch: a ResNet's starts each block at zero, so most gradients would be too.
    """
    for name, module in model.named_modules():
        if hasattr(module, "init_cfg"):
            had_its_own = _clear_own_keys(vars(module))  # a class may have a default
            if name and (had_its_own or name.rpartition(".")[2] in pretrained):
                module._is_init = True
    model.init_weights()


@contextmanager
def random_language_models(may_download: bool) -> Iterator[None]:
    """Meanwhile transformers builds a pretrained model from its config alone.

    Unless `may_download`, that config and the tokenizer must be on this machine.
    """
    if "transformers" not in sys.modules:
        yield
        return
    from transformers import PreTrainedModel

    original = vars(PreTrainedModel)["from_pretrained"]

    def from_config(cls: Any, name: str, *args: Any, **kwargs: Any) -> nn.Module:
        config = kwargs.pop("config", None) or cls.config_class.from_pretrained(name)
        own = inspect.signature(cls.__init__).parameters.keys() & kwargs.keys()
        config.update({key: kwargs[key] for key in kwargs.keys() - own if hasattr(config, key)})
        return cls(config, *args, **{key: kwargs[key] for key in own}).eval()

    PreTrainedModel.from_pretrained = classmethod(from_config)
    try:
        with nullcontext() if may_download else hub_closed():
            yield
    finally:
        PreTrainedModel.from_pretrained = original


def published_weights(path: Path, options: BuildOptions) -> Path | None:
    """The file of a bundled config's trained weights, fetched if the user asked for them."""
    if not options.pretrained or options.weights or options.structure_only:
        return None
    if (url := published_url(path)) is None:
        raise no_published_weights(str(path))
    file = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])  # where mmengine looks
    try:
        if not file.is_file():
            file.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(file))
    except OSError as error:
        raise InputError(
            f"Cannot download {url}: {first_line(error)}. Fetch it, and pass `weights=`."
        ) from error
    return file
