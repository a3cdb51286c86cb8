"""The arguments that a network is trained with, and what they mean for its memory."""

from typing import Any

from d2flops.families.recipes import Recipe


def arguments_of(network: Any) -> dict[str, Any]:
    """The arguments that a network was built or trained with, over Ultralytics' defaults."""
    from ultralytics.utils import DEFAULT_CFG_DICT

    own = getattr(network, "args", {})
    return DEFAULT_CFG_DICT | (own if isinstance(own, dict) else vars(own))


def recipe_of(network: Any, task: str, side: int) -> Recipe:
    """How Ultralytics' trainer would train the network on squares of `side` pixels."""
    arguments = arguments_of(network)
    if scaling := float(arguments.get("multi_scale") or 0):
        side = int(side * (1 + (0.5 if arguments["multi_scale"] is True else scaling)))
    images = (4 if arguments["mosaic"] else 1) * (2 if arguments["mixup"] else 1)
    return Recipe(
        size=(side, side),
        precision="fp16" if arguments["amp"] else "fp32",
        # "auto" is AdamW for all but long training.
        optimizer="sgd" if arguments["optimizer"] == "SGD" else "adam",
        keeps_an_average=True,
        images_in_one=1 if task == "classify" else images,
    )
