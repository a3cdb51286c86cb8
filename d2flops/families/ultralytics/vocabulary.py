"""The classes of YOLO-World and YOLOE, which they hold as one embedding each.

Only their number bears on the cost, so no text encoder is fetched to embed a prompt.
"""

from typing import Any

import torch
from torch.nn import functional

_WIDTH = 512


def _attribute(network: Any) -> str | None:
    """The attribute with the embeddings. None if the classes are fixed, as in a fused YOLOE."""
    classes, head = {cls.__name__ for cls in type(network).__mro__}, network.model[-1]
    if "YOLOEModel" in classes:
        return None if getattr(head, "is_fused", False) or hasattr(head, "lrpc") else "pe"
    return "txt_feats" if "WorldModel" in classes else None


def class_embeddings(network: Any) -> torch.Tensor:
    """The network's embeddings, or made-up ones if it has none yet: (1, classes, width)."""
    held = getattr(network, _attribute(network) or "", None)
    return _made_up(network.model[-1].nc, _WIDTH) if held is None else held[:1]


def own_classes(network: Any) -> list[str]:
    """The names of the classes that a prompt would replace. Empty if it takes no prompt."""
    if _attribute(network) is None:
        return []
    count, names = class_embeddings(network).shape[1], getattr(network, "names", ())
    names = list(names.values() if isinstance(names, dict) else names)
    return list(map(str, names if len(names) == count else range(count)))


def set_classes(network: Any, count: int) -> None:
    """Give the network `count` classes, in place. The caller restores it afterwards."""
    embeddings = class_embeddings(network)
    if embeddings.shape[1] != count:
        embeddings = _made_up(count, embeddings.shape[2])
        vars(network).pop("criterion", None)  # it was made for the old number
    weight = next(network.parameters())
    setattr(network, _attribute(network) or "", embeddings.to(weight.device, weight.dtype))
    network.model[-1].nc = count


def _made_up(count: int, width: int) -> torch.Tensor:
    draws = torch.randn(1, count, width, generator=torch.Generator().manual_seed(0))
    return functional.normalize(draws, dim=-1)
