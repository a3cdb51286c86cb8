"""Loading a config with mmengine, with the project's imports and the user's changes."""

import importlib.util
import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from d2flops.errors import Error, InputError, UnknownNameError, first_line, suggestion
from d2flops.families.family import BuildOptions
from d2flops.families.importing.user_code import (
    import_failure,
    import_from_working_folder,
    import_place,
    parameters_of,
)
from d2flops.families.mmdet.global_state import own_state
from d2flops.families.mmdet.zoo import package_folder
from d2flops.torch_utils.source_lines import failing_line


def read_config(path: Path, options: BuildOptions) -> Any:
    """An `mmengine.Config`."""
    from mmengine import Config

    import_from_working_folder()
    try:
        with _finding_packages():
            cfg = Config.fromfile(str(path), import_custom_modules=False)
        _check(cfg, path)
        _import_custom_modules(cfg)
        with own_state(default_scope(cfg)):
            for hook in () if options.keeps_stock_defaults else options.config_hooks:
                if isinstance(returned := hook(cfg), Config) and returned is not cfg:
                    cfg.merge_from_dict(returned.to_dict())
            for key, value in options.keywords().items():
                apply_override(cfg, key, value)
        _import_custom_modules(cfg)  # a hook or an override may have named more
    except Error:
        raise
    except Exception as error:
        raise InputError(f"Cannot load the config {path}: {cause_of(error)}.") from error
    return cfg


def default_scope(cfg: Any) -> str:
    return (cfg and cfg.get("default_scope")) or "mmdet"


def cause_of(error: Exception) -> str:
    if isinstance(error, ImportError):
        return import_failure(error).rstrip(".")
    if isinstance(error, KeyError) and " is not in the " in str(error):
        name = str(error.args[0]).partition(" is not in the ")[0]
        return (
            f"nothing named {name} is registered. Check its spelling, or import its module in the "
            "config's custom_imports or with `setup=`"
        )
    if not str(error):  # mmdetection checks many values with a bare `assert`
        return f"{type(error).__name__} at {failing_line(error)}"
    return first_line(error).rstrip(".")


def _check(cfg: Any, path: Path) -> None:
    if not isinstance(cfg.get("model"), Mapping) or "type" not in cfg.model:
        raise InputError(
            f"{path} defines no `model` with a `type`. Name a whole config, or for a function "
            f"that returns a model, use {path}:FUNCTION."
        )
    if "data" in cfg and "test_dataloader" not in cfg and "data_preprocessor" not in cfg.model:
        raise InputError(
            f"{path} is a config for mmdetection 2. Migrate it to mmdetection 3, or name a "
            "function that builds its model."
        )
    if importlib.util.find_spec(scope := default_scope(cfg)) is None:
        raise InputError(f"Cannot load the config {path}: its default_scope needs {scope}.")


def _import_custom_modules(cfg: Any) -> None:
    """As mmengine would, but with our messages for a module that is missing."""
    wanted = cfg.get("custom_imports") or {}
    names = wanted.get("imports") or []
    for name in [names] if isinstance(names, str) else names:
        try:
            import_place(name)
        except InputError as error:
            if not wanted.get("allow_failed_imports"):
                cause = str(error).partition(" If it is meant")[0]
                raise InputError(f"Cannot load the config's custom_imports. {cause}") from error


@contextmanager
def _finding_packages() -> Iterator[None]:
    """mmengine finds the package of a base such as `mmdet::...` with `pkg_resources`.

    setuptools has dropped that module. Without it, packages are found as `import` finds them.
    """
    from mmengine.config import config

    if importlib.util.find_spec("pkg_resources"):
        yield
        return
    before = config.is_installed, config.get_installed_path
    config.is_installed = lambda name: package_folder(name) is not None
    config.get_installed_path = lambda name: str(package_folder(name) or name)
    try:
        yield
    finally:
        config.is_installed, config.get_installed_path = before


_READ = (
    "model test_dataloader val_dataloader train_dataloader default_scope custom_imports randomness"
).split()


def apply_override(cfg: Any, key: str, value: Any) -> None:
    """A mapping is merged into the one that is there, unless it has `_delete_`."""
    if key == "load_from" and value:
        raise InputError("A config's load_from is not read. Name the checkpoint in `weights=`.")
    *path, last = key.split(".")
    node = cfg
    for depth, name in enumerate(path):
        _check_name(node, name, path[:depth], is_last=False)
        child = node[_index(node, name)]
        if isinstance(child, tuple):
            node[_index(node, name)] = list(child)
        node = node[_index(node, name)]
    _check_name(node, last, path, is_last=True)
    _assign(node, _index(node, last), value)


def _index(node: Any, name: str) -> Any:
    return int(name) if isinstance(node, list) else name


def _assign(node: Any, index: Any, value: Any) -> None:
    from mmengine import ConfigDict

    if not isinstance(value, Mapping):
        node[index] = ConfigDict(value=value)["value"]  # which converts the mappings in a list
        return
    old = node[index] if isinstance(node, list) else node.get(index)
    if not isinstance(old, Mapping) or value.get("_delete_"):
        node[index] = ConfigDict()
    for name, item in value.items():
        if name != "_delete_":
            _assign(node[index], name, item)


def _check_name(node: Any, name: str, path: list[str], is_last: bool) -> None:
    """A key must exist, or be an argument of the class that its mapping builds."""
    advice = ""
    if isinstance(node, list):
        known = set(map(str, range(-len(node), len(node))))
    elif not path:
        known = {*node, *(("custom_imports", "default_scope", "load_from") * is_last)}
    elif isinstance(node, Mapping):
        arguments = _arguments_of(node.get("type"))
        known = {*map(str, node), *(arguments if is_last else ())}
        if not arguments or name in arguments:
            advice = f" To add it, set {'.'.join(path)} to {{{name!r}: VALUE}}."
    else:
        known = set()
    if name not in known:
        key = ".".join([*path, name])
        hint = suggestion(name, known) + advice
        raise UnknownNameError(f"The config has no key {key}.{hint or ' Check its spelling.'}")


def _arguments_of(kind: Any) -> set[str]:
    from mmdet import registry

    if isinstance(kind, str):
        registries = (registry.MODELS, registry.TASK_UTILS, registry.TRANSFORMS, registry.DATASETS)
        kind = next(filter(None, (_registered(one, kind) for one in registries)), None)
    takers = [vars(c).get("__init__") for c in kind.__mro__] if inspect.isclass(kind) else [kind]
    return {p.name for taker in filter(inspect.isfunction, takers) for p in parameters_of(taker)}


def _registered(registry: Any, name: str) -> Any:
    with registry.switch_scope_and_registry(None) as in_scope:
        return in_scope.get(name)


def notes_on_overrides(keys: Iterable[str]) -> list[str]:
    """Variables such as `test_pipeline` were copied into other keys as the file ran."""
    idle = [key for key in keys if key.partition(".")[0] not in (*_READ, "load_from")]
    if not idle:
        return []
    return [
        f"Setting {', '.join(idle)} changes neither the model nor its resizing. They come from the "
        "keys under model and test_dataloader.dataset.pipeline, which were filled in before."
    ]
