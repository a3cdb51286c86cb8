"""detectron2's two kinds of config, behind one interface."""

import builtins
import importlib.util
import inspect
import io
import re
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import yaml
from torch import nn

from d2flops.errors import Error, InputError, UnknownNameError, first_line, suggestion
from d2flops.files import read_text
from d2flops.sources.data.catalog import DatasetNotHere, dataset_of_records, registered_dataset
from d2flops.sources.data.pictures import Dataset
from d2flops.sources.models.subject import ModelOptions

SUFFIXES = (".yaml", ".yml", ".py")


class Config(Protocol):
    weights_key: str
    weights: str
    seed: int | None
    device: str | None
    image_format: str
    #: How many proposals a model without a proposal generator expects.
    proposals: int

    def build_model(self) -> nn.Module: ...
    def augmentations(self) -> list[Any]: ...
    def dataset(self, training: bool) -> Dataset | None: ...


def zoo_folder() -> Path | None:
    """Found without importing `model_zoo`, which needs `pkg_resources`."""
    spec = importlib.util.find_spec("detectron2")
    if spec is None or spec.origin is None:
        return None
    package = Path(spec.origin).parent
    folders = (package / "model_zoo" / "configs", package.parent / "configs")
    return next((folder for folder in folders if folder.is_dir()), None)


@contextmanager
def importable_model_zoo() -> Iterator[None]:
    """Lend `model_zoo` the one function of `pkg_resources` that it uses."""
    if "pkg_resources" in sys.modules:
        yield
        return
    stand_in = sys.modules["pkg_resources"] = types.ModuleType("pkg_resources")
    folder = zoo_folder() or Path()
    vars(stand_in)["resource_filename"] = lambda _, name: str(folder.parent / name)
    try:
        importlib.import_module("detectron2.model_zoo")
    finally:
        del sys.modules["pkg_resources"]
    yield


def _opened(path: Path) -> io.StringIO:
    stream = io.StringIO(read_text(path))
    stream.name = str(path)  # for YAML's messages
    return stream


def load_config(path: Path, options: ModelOptions) -> Config:
    try:
        is_lazy = path.suffix.lower() == ".py" or "_target_" in read_text(path)
        return LazyConfigFile(path, options) if is_lazy else YacsConfig(path, options)
    except Error:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error.__cause__, SyntaxError) else error
        text = (
            " ".join(str(cause).split()) if isinstance(cause, yaml.YAMLError) else first_line(cause)
        )
        if "Non-existent config key" in text:
            key = text.strip("'").rpartition(" ")[2]
            text = (
                f"detectron2 has no key {key}. If a project adds it, pass its function, as in "
                "--setup detectron2.projects.point_rend:add_pointrend_config"
            )
        raise InputError(f"Cannot load the config {path}: {text[:400]}.") from error


def _unknown_key(key: str, known: Any) -> UnknownNameError:
    return UnknownNameError(
        f"The config has no key {key}.{suggestion(key, known) or ' Check its spelling.'}"
    )


class YacsConfig:
    weights_key = "MODEL.WEIGHTS"

    def __init__(self, path: Path | None, options: ModelOptions) -> None:
        from detectron2.config import CfgNode, get_cfg

        class AnyEncoding(CfgNode):
            @classmethod
            def _open_cfg(cls, name: str) -> Any:
                return super()._open_cfg(name) if "://" in name else _opened(Path(name))

        self._cfg = cfg = get_cfg()
        for hook in options.config_hooks:
            hook(cfg)
        if path is not None:
            if not isinstance(yaml.compose(_opened(path)), yaml.MappingNode):
                raise ValueError("it is empty, or not a mapping of keys to values")
            vars(cfg)["load_yaml_with_base"] = AnyEncoding.load_yaml_with_base
            cfg.merge_from_file(str(path))
            del vars(cfg)["load_yaml_with_base"]
        for key, text in options.overrides:
            self._override(key, text)
        self.weights, self.device = cfg.MODEL.WEIGHTS, cfg.MODEL.DEVICE
        self.seed = cfg.SEED if cfg.SEED >= 0 else None
        self.image_format = cfg.INPUT.FORMAT
        self.proposals = cfg.DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TEST
        cfg.MODEL.DEVICE = "cpu"

    def _keys(self, node: Any, prefix: str = "") -> Iterator[str]:
        for name, value in node.items():
            yield from (
                self._keys(value, f"{prefix}{name}.")
                if isinstance(value, dict)
                else [prefix + name]
            )

    def _override(self, key: str, text: str) -> None:
        if key not in set(self._keys(self._cfg)):
            raise _unknown_key(key, self._keys(self._cfg))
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

    def build_model(self) -> nn.Module:
        from detectron2.modeling import build_model

        return build_model(self._cfg)

    def augmentations(self) -> list[Any]:
        from detectron2.data.detection_utils import build_augmentation

        return build_augmentation(self._cfg, is_train=False)

    def dataset(self, training: bool) -> Dataset | None:
        names = self._cfg.DATASETS.TEST
        return registered_dataset(names if isinstance(names, str) else names[0]) if names else None


class LazyConfigFile:
    weights_key = "train.init_checkpoint"

    def __init__(self, path: Path, options: ModelOptions) -> None:
        from detectron2.config import LazyConfig

        with importable_model_zoo(), _reading_any_encoding():
            self._cfg = LazyConfig.load(str(path))
        if "model" not in self._cfg:
            raise InputError(
                f"{path} defines no `model`, so it is not a LazyConfig. "
                f"For a function that returns a model, use {path}:FUNCTION."
            )
        for key, text in options.overrides:
            self._check_key(key)
            LazyConfig.apply_overrides(self._cfg, [f"{key}={_for_hydra(text)}"])
        self.weights = self._get("train.init_checkpoint") or ""
        self.device, seed = self._get("train.device"), self._get("train.seed")
        self.seed = seed if isinstance(seed, int) and seed >= 0 else None
        self.image_format = self._get("dataloader.test.mapper.image_format") or "BGR"
        self.proposals = self._get("dataloader.test.mapper.precomputed_proposal_topk") or 1000

    def _get(self, key: str) -> Any:
        from omegaconf import OmegaConf

        return OmegaConf.select(self._cfg, key, default=None, throw_on_resolution_failure=False)

    def _check_key(self, key: str) -> None:
        """A key must exist, or be an argument that its `_target_` takes."""
        from omegaconf import DictConfig, ListConfig

        parent_key, _, name = key.replace("[", ".").replace("]", "").rpartition(".")
        parent = self._get(parent_key) if parent_key else self._cfg
        known: set[str] = set()
        if key in ("train.init_checkpoint", "train.device", "train.seed"):
            return
        if isinstance(parent, DictConfig):
            known = {*map(str, parent), *_arguments_of(parent.get("_target_"))}
        elif isinstance(parent, ListConfig):
            known = set(map(str, range(-len(parent), len(parent))))
        elif parent is None:
            self._check_key(parent_key)
        if name not in known:
            raise _unknown_key(key, [f"{parent_key}.{other}".lstrip(".") for other in known])

    def build_model(self) -> nn.Module:
        from detectron2.config import instantiate

        return instantiate(self._cfg.model)

    def augmentations(self) -> list[Any]:
        from detectron2.config import instantiate

        mapper = "dataloader.test.mapper"
        listed = self._get(f"{mapper}.augmentations") or self._get(f"{mapper}.augmentation")
        return list(instantiate(listed or []))

    def _target_is(self, key: str, name: str) -> bool:
        target = self._get(f"{key}._target_")
        return getattr(target, "__name__", str(target)).rpartition(".")[2] == name

    def dataset(self, training: bool) -> Dataset | None:
        from detectron2.config import instantiate

        if self._get("dataloader.test") is None:
            return None
        names = self._get("dataloader.test.dataset.names")
        is_plain = self._target_is("dataloader.test.mapper", "DatasetMapper")
        if is_plain and self._target_is("dataloader.test.dataset", "get_detection_dataset_dicts"):
            datasets = [
                registered_dataset(n) for n in ([names] if isinstance(names, str) else names)
            ]
            pictures = [picture for dataset in datasets for picture in dataset.pictures]
            description = ", ".join(dataset.description for dataset in datasets)
            return Dataset(description, pictures, any(d.has_pixels for d in datasets))
        key = "dataloader.train" if training else "dataloader.test"
        try:
            if is_plain:
                records = instantiate(self._get("dataloader.test.dataset"))
                return dataset_of_records(list(records), "dataloader.test")
            if self._get(key) is None:
                return None
            if "num_workers" in self._get(key):
                self._get(key).num_workers = 0
            return Dataset(key, has_pixels=True, loader=instantiate(self._get(key)))
        except (OSError, KeyError, RuntimeError, AssertionError) as error:
            raise DatasetNotHere(f"Cannot load {key}: {first_line(error)}. Pass --data.") from error


def _for_hydra(text: str) -> str:
    """Hydra's grammar has no tuples, and needs quotes around most paths."""
    if text.startswith("(") and text.endswith(")"):
        return f"[{text[1:-1].rstrip(', ')}]"
    is_structured = text.startswith(tuple("[{'\"$"))
    is_word = re.fullmatch(r"[\w.+-]+", text, re.ASCII)
    return text if is_structured or is_word else f"'{text}'"


def _arguments_of(target: Any) -> Iterator[str]:
    from detectron2.utils.registry import locate

    target = locate(target) if isinstance(target, str) else target
    functions = (
        [vars(c).get("__init__") for c in target.__mro__] if inspect.isclass(target) else [target]
    )
    for function in filter(inspect.isfunction, functions):
        parameters = inspect.signature(function).parameters.values()
        yield from (
            p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        )


@contextmanager
def _reading_any_encoding() -> Iterator[None]:
    """LazyConfig reads a file and its imports as plain UTF-8, and fails on a byte-order mark."""
    from detectron2.config import lazy

    manager, original_import = lazy.PathManager, builtins.__import__
    lazy.PathManager = types.SimpleNamespace(
        open=lambda name, *_: _opened(Path(manager.get_local_path(name))),
        isfile=manager.isfile,
    )
    try:
        yield
    finally:
        lazy.PathManager = manager
        builtins.__import__ = original_import  # it leaves its own in place after an error
