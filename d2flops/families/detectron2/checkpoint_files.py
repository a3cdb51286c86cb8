"""The checkpoint that a config names, and checkpoints whose keys detectron2 converts."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import nn

from d2flops.errors import InputError, first_line
from d2flops.families.base import BuildOptions
from d2flops.families.building import no_published_weights
from d2flops.families.checkpoints import Checkpoint
from d2flops.families.detectron2.config_files import Config
from d2flops.families.detectron2.zoo import published_checkpoint


def own_checkpoint(path: Path, config: Config, options: BuildOptions) -> Path | None:
    """The config's own checkpoint. One that is not on disk is fetched only on request."""
    location, asked = config.weights, config.weights_key in options.overrides
    if options.pretrained and not asked:
        location = published_checkpoint(path) or location
        if not location:
            raise no_published_weights(str(path))
    if "://" not in location:
        return Path(location.partition("?")[0]).expanduser() if location else None
    if not (asked or options.pretrained):
        return None
    from detectron2.utils.file_io import PathManager

    try:
        return Path(PathManager.get_local_path(location.partition("?")[0]))
    except Exception as error:
        raise InputError(
            f"Cannot download {location}: {first_line(error)}. Fetch it, and pass `weights=`."
        ) from error


def with_keys_of(model: nn.Module, checkpoint: Checkpoint) -> Checkpoint:
    """Backbones converted from Caffe2 and pycls match our names only by their endings."""
    path, content, tensors = checkpoint.path, checkpoint.content, checkpoint.tensors
    if isinstance(content, Mapping):
        from_caffe2 = path.suffix == ".pkl" and content.get("__author__", "Caffe2") == "Caffe2"
        from_caffe2 &= any(key.endswith("_w") for key in tensors)
        if from_caffe2 or content.get("matching_heuristics") or path.suffix == ".pyth":
            from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts

            tensors = align_and_update_state_dicts(model.state_dict(), tensors, from_caffe2)
    return replace(checkpoint, tensors=tensors)
