"""The checkpoints that a config names: doing without them, or fetching the published one.

A config usually starts its backbone or text encoder from weights that mmdetection downloads.
d2flops downloads nothing unless asked, so those get random weights.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from d2flops.errors import explained
from d2flops.families.family import BuildOptions, no_published_weights
from d2flops.families.mmdet.config import class_name, mappings_in
from d2flops.families.mmdet.zoo import published_url

_CHECKPOINT_KEYS = ("pretrained", "load_from", "teacher_ckpt", "checkpoint", "checkpoint_path")


def _is_pretrained(init: Any) -> bool:
    """Whether an `init_cfg` loads weights. It has no type if the backbone reads it, as in PVT."""
    return isinstance(init, Mapping) and ("checkpoint" in init or "Pretrained" in class_name(init))


def _clear_own_keys(node: MutableMapping[str, Any]) -> bool:
    """Remove a mapping's checkpoints, and return whether it had any."""
    found = [key for key in _CHECKPOINT_KEYS if isinstance(node.get(key), str | Path)]
    node.update(dict.fromkeys(found))
    if node.get("pretrained") is True:  # timm's and torchvision's
        found.append("pretrained")
        node["pretrained"] = False
    given = node.get("init_cfg")
    initialisers = given if isinstance(given, list | tuple) else [given]
    if any(map(_is_pretrained, initialisers)):  # the others stay, such as a classifier's prior
        found.append("init_cfg")
        node["init_cfg"] = [one for one in initialisers if not _is_pretrained(one)] or None
    return bool(found)


def clear_weights(model_cfg: Any) -> set[str]:
    """Take every checkpoint out of a config. Returns the keys of the mappings that had one."""
    return {key for key, node in mappings_in(model_cfg) if _clear_own_keys(node)}


def initialise(model: Any, pretrained: set[str]) -> None:
    """Draw the weights that training would start from.

    Modules named in `pretrained` keep their constructors' weights. Their `init_weights` is for
    training from scratch: a ResNet's starts each block at zero, so most gradients would be too.
    """
    for name, module in model.named_modules():
        if hasattr(module, "init_cfg"):
            had_its_own = _clear_own_keys(vars(module))  # a class may have a default
            if name and (had_its_own or name.rpartition(".")[2] in pretrained):
                module._is_init = True
    model.init_weights()


@contextmanager
def random_language_models() -> Iterator[None]:
    """In this block, transformers' `from_pretrained` builds from the config and loads nothing."""
    if "transformers" not in sys.modules:
        yield
        return
    from transformers import PreTrainedModel

    def from_config(cls: Any, name: str, *args: Any, **kwargs: Any) -> nn.Module:
        config = kwargs.pop("config", None) or cls.config_class.from_pretrained(name)
        own = inspect.signature(cls.__init__).parameters.keys() & kwargs.keys()
        config.update({key: kwargs[key] for key in kwargs.keys() - own if hasattr(config, key)})
        return cls(config, *args, **{key: kwargs[key] for key in own}).eval()

    with patch.object(PreTrainedModel, "from_pretrained", classmethod(from_config)):
        yield


def published_weights(path: Path, options: BuildOptions) -> Path | None:
    """The file of a bundled config's trained weights, fetched if the user asked for them."""
    if not options.pretrained or options.weights or options.structure_only:
        return None
    if (url := published_url(path)) is None:
        raise no_published_weights(str(path))
    file = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])  # where mmengine looks
    with explained(f"Cannot download {url}", "Fetch it, and pass `weights=`.", only=OSError):
        if not file.is_file():
            file.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(file))
    return file
