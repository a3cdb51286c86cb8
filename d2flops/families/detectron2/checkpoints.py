"""The checkpoint that a config names, and checkpoints whose keys detectron2 converts."""

import os
from collections.abc import Mapping
from pathlib import Path

from torch import nn

from d2flops.errors import InputError, explained
from d2flops.families.checkpoints.loading import Converter
from d2flops.families.checkpoints.reading import Checkpoint, Tensors, split_query
from d2flops.families.detectron2.config import Config
from d2flops.families.detectron2.zoo import published_checkpoint
from d2flops.families.family import BuildOptions, no_published_weights
from d2flops.results.method import Weights


def own_checkpoint(path: Path, config: Config, options: BuildOptions) -> Path | None:
    """The checkpoint that the config names, if any. A URL is downloaded only on request."""
    location, asked = config.weights, config.weights_key in options.overrides
    if options.pretrained and not asked:
        location = published_checkpoint(path) or location
        if not location:
            raise no_published_weights(str(path))
    if "://" in location:
        return _downloaded(location) if asked or options.pretrained else None
    if not location:
        return None
    local = Path(os.path.expanduser(location))
    if os.path.isfile(split_query(local)[0]):
        return local
    # A training step starts from any weights, and is how unused parameters are found.
    must_be_measured = options.needs_values and not options.random_means_capacity
    if asked or options.pretrained or (must_be_measured and not options.training):
        fix = "Check the path" if asked else "Set it to a file that is here"
        raise InputError(
            f"There is no checkpoint file {location}, which {config.weights_key} names. {fix}, "
            'or set it to "" for random weights.'
        )
    return None


def weights_not_loaded(config: Config) -> Weights:
    """Random `Weights` that say why the checkpoint that the config names was not loaded."""
    why = f"names {config.weights}, which is not on this machine"
    if "://" in config.weights:
        why = "is not downloaded unless you ask for pretrained weights"
    return Weights(why_random=f"{config.weights_key} {why}")


def _downloaded(url: str) -> Path:
    from detectron2.utils.file_io import PathManager

    address, _, query = url.partition("?")
    with explained(f"Cannot download {url}", "Fetch it, and pass `weights=`."):
        local = PathManager.get_local_path(address)
    return Path(f"{local}?{query}" if query.startswith("matching_heuristics=") else local)


def converter(model: nn.Module, checkpoint: Checkpoint) -> Converter | None:
    """detectron2's matching of keys by their endings, for the files that it would use it on."""
    suffix = checkpoint.path.suffix
    content = checkpoint.content if isinstance(checkpoint.content, Mapping) else {}
    from_caffe2 = suffix == ".pkl" and content.get("__author__", "Caffe2") == "Caffe2"
    asked = checkpoint.matching_heuristics or content.get("matching_heuristics")
    if not (asked or from_caffe2 or suffix == ".pyth"):
        return None

    def convert(tensors: Tensors) -> Tensors:
        from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts

        wanted = model.state_dict()
        if not (from_caffe2 and any(key.endswith("_w") for key in tensors)):
            return align_and_update_state_dicts(wanted, tensors, c2_conversion=False)
        tensors = {key: value for key, value in tensors.items() if not key.endswith("_momentum")}
        tensors = align_and_update_state_dicts(wanted, tensors, c2_conversion=True)
        # Caffe2 folds a frozen norm's statistics into its scale, so the initial ones are right.
        return {
            key: value
            for key, value in wanted.items()
            if ".running_" in key and f"{key.rpartition('.')[0]}.weight" in tensors
        } | tensors

    return convert
