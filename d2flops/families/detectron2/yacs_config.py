"""detectron2's yacs configs."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from d2flops.data.catalog import registered_dataset
from d2flops.data.pictures import Dataset
from d2flops.errors import InputError
from d2flops.families.base import BuildOptions
from d2flops.families.detectron2.config_files import opened, unknown_key


class YacsConfig:
    """A YAML file over detectron2's defaults, or with no path the defaults alone."""

    weights_key = "MODEL.WEIGHTS"

    def __init__(self, path: Path | None, options: BuildOptions) -> None:
        from detectron2.config import CfgNode, get_cfg

        class AnyEncoding(CfgNode):
            """Opens a file and its bases as `read_text` does."""

            @classmethod
            def _open_cfg(cls, name: str) -> Any:
                return super()._open_cfg(name) if "://" in name else opened(Path(name))

        self._cfg = cfg = get_cfg()
        for hook in options.config_hooks:
            hook(cfg)
        if path is not None:
            if not isinstance(yaml.compose(opened(path)), yaml.MappingNode):
                raise ValueError("it is empty, or not a mapping of keys to values")
            vars(cfg)["load_yaml_with_base"] = AnyEncoding.load_yaml_with_base
            cfg.merge_from_file(str(path))
            del vars(cfg)["load_yaml_with_base"]
        for key, value in options.overrides.items():
            if isinstance(value, Mapping):
                raise InputError(
                    f"The override {key} is a dict. Use dotted keys, as in MODEL.MASK_ON."
                )
            self._override(key, str(value))
        self.weights, self.device = cfg.MODEL.WEIGHTS, cfg.MODEL.DEVICE
        self.seed = cfg.SEED if cfg.SEED >= 0 else None
        self.image_format = cfg.INPUT.FORMAT
        self.proposals = cfg.DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TEST

    def _keys(self, node: Any, prefix: str = "") -> Iterator[str]:
        for name, value in node.items():
            yield from (
                self._keys(value, f"{prefix}{name}.")
                if isinstance(value, dict)
                else [prefix + name]
            )

    def _override(self, key: str, text: str) -> None:
        if key not in set(self._keys(self._cfg)):
            raise unknown_key(key, self._keys(self._cfg))
        *parents, name = key.split(".")
        node = self._cfg
        for parent in parents:
            node = node[parent]
        value: Any = {"true": "True", "false": "False"}.get(text, text)
        if isinstance(node[name], float) and text.lstrip("-").isdigit():
            value = float(text)
        try:
            self._cfg.merge_from_list([key, value])
        except (ValueError, AssertionError) as error:
            raise InputError(
                f"{key} cannot be {text!r}. It takes a value like its present one, {node[name]!r}."
            ) from error

    def build_model(self, device: str) -> nn.Module:
        from detectron2.modeling import build_model

        self._cfg.MODEL.DEVICE = device
        return build_model(self._cfg)

    def augmentations(self) -> list[Any]:
        from detectron2.data.detection_utils import build_augmentation

        return build_augmentation(self._cfg, is_train=False)

    def dataset(self, training: bool) -> Dataset | None:
        names = self._cfg.DATASETS.TEST
        return registered_dataset(names if isinstance(names, str) else names[0]) if names else None
