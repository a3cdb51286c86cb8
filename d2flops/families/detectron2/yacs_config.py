"""Loading a yacs config, even one that a training run dumped with another detectron2's keys."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from d2flops.data.catalog import registered_dataset
from d2flops.data.dataset import Dataset
from d2flops.errors import InputError, suggestion
from d2flops.families.detectron2.config import Config
from d2flops.families.detectron2.defaults import apply_edits, edits_between, stock_defaults
from d2flops.families.detectron2.recipe import yacs_recipe
from d2flops.families.detectron2.savings import yacs_savings
from d2flops.families.family import BuildOptions, unknown_key
from d2flops.families.recipes import Recipe
from d2flops.families.subject import ProjectConfig

# These keys are about training or data, so unknown ones among them cannot change the model.
_BESIDE_THE_MODEL = ("SOLVER.", "DATALOADER.", "DATASETS.", "FLOAT32_PRECISION")
# A newer detectron2's keys that change the model only when on, and those that depend on them.
_SWITCHES = ("MODEL.ROI_BOX_HEAD.USE_FED_LOSS", "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE")
_BEHIND_A_SWITCH = "MODEL.ROI_BOX_HEAD.FED_LOSS_"
# A constructor may load these itself, as DensePose's does. Without them its weights are random.
_WEIGHT_FILES = ("WEIGHTS", "INIT_FILE")


class YacsConfig(Config):
    """A YAML file over detectron2's defaults, or with no path the defaults alone."""

    weights_key = "MODEL.WEIGHTS"

    def __init__(self, path: Path | None, options: BuildOptions) -> None:
        self._cfg, self.changed_defaults = _set_up(options)
        cfg = self._cfg
        if path is not None and (ignored := _merge(cfg, path)):
            self.notes = [
                "This detectron2 lacks some of the config's keys. They do not change the model, "
                f"and were ignored: {', '.join(ignored)}."
            ]
        for key, value in options.overrides.items():
            if isinstance(value, Mapping):
                raise InputError(
                    f"The override {key} is a dict. Use dotted keys, as in MODEL.MASK_ON."
                )
            self._override(key, str(value))
        self.weights, self.device = cfg.MODEL.WEIGHTS or "", cfg.MODEL.DEVICE
        for key in () if options.pretrained else _keys(cfg.MODEL, "MODEL."):
            *section, name = key.split(".")
            if name in _WEIGHT_FILES and "://" in str(_value_at(cfg, [*section, name])):
                _value_at(cfg, section)[name] = ""
        self.seed = cfg.SEED if cfg.SEED >= 0 else None
        self.image_format = cfg.INPUT.FORMAT
        self.proposals = cfg.DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TEST
        self.augments_at_test_time = cfg.TEST.AUG.ENABLED
        names = cfg.DATASETS.TEST or ()
        self._test_dataset = names if isinstance(names, str) else next(iter(names), None)
        self.has_masks = cfg.MODEL.MASK_ON
        self.has_polygon_masks = cfg.INPUT.MASK_FORMAT == "polygon"

    def _override(self, key: str, text: str) -> None:
        if key not in set(_keys(self._cfg)):
            raise unknown_key(key, suggestion(key, _keys(self._cfg)))
        present = _value_at(self._cfg, key.split("."))
        value: Any = {"true": "True", "false": "False"}.get(text, text)
        if isinstance(present, float) and text.lstrip("-").isdigit():
            value = float(text)
        try:
            self._cfg.merge_from_list([key, value])
        except (ValueError, AssertionError) as error:
            raise InputError(
                f"{key} cannot be {text!r}. It takes a value like its present one, {present!r}."
            ) from error

    def build_model(self, device: str) -> nn.Module:
        from detectron2.modeling import build_model

        self._cfg.MODEL.DEVICE = device
        return build_model(self._cfg)

    def augmentations(self) -> list[Any]:
        from detectron2.data.detection_utils import build_augmentation

        return build_augmentation(self._cfg, is_train=False)

    def recipe(self) -> Recipe:
        return yacs_recipe(self._cfg, self._added_input_keys())

    def savings(self, backbone: nn.Module) -> Iterator[dict[str, Any]]:
        keys = _keys(self._cfg.MODEL, "MODEL.")
        return yacs_savings({key: _value_at(self._cfg, key.split(".")) for key in keys}, backbone)

    def for_project(self) -> ProjectConfig:
        cfg = self._cfg.clone()
        cfg.DATALOADER.NUM_WORKERS = 0  # processes of its own would not follow the seed
        return ProjectConfig(cfg, self._test_dataset)

    def _added_input_keys(self) -> list[str]:
        stock = set(_keys(stock_defaults().INPUT))
        return [f"INPUT.{key}" for key in _keys(self._cfg.INPUT) if key not in stock]

    def resizing_notes(self) -> list[str]:
        if not (added := self._added_input_keys()):
            return []
        return [
            "Images were resized as detectron2 does it. If the project resizes them its own way, "
            "these figures are wrong: count it with its mapper. Its own input keys were not read: "
            f"{', '.join(added)}."
        ]

    def dataset(self, training: bool, as_images: bool) -> Dataset | None:
        return registered_dataset(self._test_dataset) if self._test_dataset else None


def _keys(node: Any, prefix: str = "") -> Iterator[str]:
    for name, value in node.items():
        yield from _keys(value, f"{prefix}{name}.") if isinstance(value, dict) else [prefix + name]


def _set_up(options: BuildOptions) -> tuple[Any, list[str]]:
    """The defaults after the user's setup functions, and the built-in keys that those changed."""
    from detectron2.config import CfgNode, get_cfg

    cfg, stock = get_cfg(), stock_defaults()
    for hook in options.config_hooks:
        returned = hook(cfg)
        if isinstance(returned, CfgNode) and returned is not cfg:
            apply_edits(cfg, edits_between(stock, returned))
    cfg.defrost()
    if options.keeps_stock_defaults:
        apply_edits(cfg, list(edits_between(cfg, stock)))
    changed = [
        f"{'.'.join(path)} (from {before!r} to {_value_at(cfg, path)!r})"
        for path, before in edits_between(cfg, stock)
    ]
    return cfg, changed


def _value_at(node: Any, path: Sequence[str]) -> Any:
    return _value_at(node.get(path[0]), path[1:]) if path else node


def _merge(cfg: Any, path: Path) -> list[str]:
    """Merge a YAML file into `cfg`. Returns the file's unknown keys that were ignored."""

    class FromBytes(type(cfg)):  # type: ignore[misc]
        """Hands a file and its bases to YAML as bytes, so that a byte-order mark is understood."""

        @classmethod
        def _open_cfg(cls, name: str) -> Any:
            return super()._open_cfg(name) if "://" in name else open(name, "rb")

    loaded = FromBytes.load_yaml_with_base(str(path), allow_unsafe=True)
    if isinstance(loaded.get("rows"), list):
        raise InputError(f"{path} lists a table's rows, and is no config. Use `d2flops table`.")
    ignored = list(_make_room(cfg, loaded, ""))
    vars(cfg)["load_yaml_with_base"] = lambda *_, **__: loaded
    cfg.merge_from_file(str(path))  # which also upgrades a config of an older version
    del vars(cfg)["load_yaml_with_base"]
    return ignored


def _make_room(node: Any, loaded: Mapping[str, Any], prefix: str) -> Iterator[str]:
    """Let `node` accept the file's harmless keys that it lacks, and yield those keys."""
    for name, value in loaded.items():
        key = f"{prefix}{name}"
        is_harmless = key.startswith(_BESIDE_THE_MODEL)
        if name not in node:
            if key in _SWITCHES and value:
                raise InputError(
                    f"The config turns {key} on, which changes the model, and this detectron2 "
                    "lacks it. Install detectron2 from its git main."
                )
            if is_harmless or key in _SWITCHES or key.startswith(_BEHIND_A_SWITCH):
                node[name] = type(node)(new_allowed=True) if isinstance(value, Mapping) else None
                yield key
        elif isinstance(node[name], Mapping):
            if isinstance(value, Mapping):
                yield from _make_room(node[name], value, f"{key}.")
        elif _was_set_by_a_script(node[name], value, is_harmless):
            node[name] = None  # which yacs lets any value replace


def _was_set_by_a_script(default: Any, value: Any, is_harmless: bool) -> bool:
    """Whether it has a type that yacs refuses in a file, but not in a script's `cfg.KEY = 800`."""
    if isinstance(default, tuple | list) and isinstance(value, tuple | list):
        return False
    numeric = (int, float, tuple, list)
    are_numbers = isinstance(default, numeric) and isinstance(value, numeric)
    return type(default) is not type(value) and (is_harmless or are_numbers)
