"""Loading a config with mmengine, with the project's imports and the user's overrides.

Overrides are applied as mmdetection's own tools do, except that an unknown key is refused.
"""

import importlib.util
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

from d2flops.errors import InputError, explained, first_line, suggestion
from d2flops.families.family import BuildOptions, unknown_key
from d2flops.families.importing.user_code import (
    import_failure,
    import_file_or_module,
    import_from_working_folder,
    keywords_of,
)
from d2flops.families.mmdet.global_state import own_state
from d2flops.families.mmdet.zoo import package_folder
from d2flops.torch_utils.source_lines import failing_line

# The top-level keys that the model and its inputs come from. Overriding another gets a note.
_USED_KEYS = """model test_dataloader val_dataloader train_dataloader default_scope custom_imports
    randomness load_from""".split()
# Top-level keys that an override may add to a config that lacks them.
_OPTIONAL_KEYS = ("custom_imports", "default_scope", "load_from")


def read_config(path: Path, options: BuildOptions) -> Any:
    """Load an `mmengine.Config`, then apply the user's setup functions and overrides to it."""
    from mmengine import Config

    import_from_working_folder()
    with explained(f"Cannot load the config {path}", cause_of=cause_of):
        with _finding_packages():
            cfg = Config.fromfile(str(path), import_custom_modules=False)
        _require_a_model(cfg, path)
        _import_custom_modules(cfg)
        with own_state(default_scope(cfg)):
            for hook in () if options.keeps_stock_defaults else options.config_hooks:
                if isinstance(returned := hook(cfg), Config) and returned is not cfg:
                    cfg.merge_from_dict(returned.to_dict())
            for key, value in options.keywords().items():
                _apply_override(cfg, key, value)
        _import_custom_modules(cfg)  # a hook or an override may have named more
    return cfg


def default_scope(cfg: Any) -> str:
    """The library in whose registries mmengine looks up each `type`. `cfg` may be None."""
    return (cfg and cfg.get("default_scope")) or "mmdet"


def class_name(node: Any) -> str:
    """The name, without a scope, of the class that a mapping in a config builds."""
    kind = node.get("type") if isinstance(node, Mapping) else None
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def mappings_in(node: Any, key: str = "") -> Iterator[tuple[str, MutableMapping[str, Any]]]:
    """Each mapping in a config, outermost first, with the key that it or its list is under."""
    if isinstance(node, MutableMapping):
        yield key, node
        for inner_key, value in node.items():
            yield from mappings_in(value, str(inner_key))
    elif isinstance(node, list | tuple):
        for item in node:
            yield from mappings_in(item, key)


def registered(registry: Any, name: str, scope: str | None = None) -> Any:
    """What an mmengine registry holds under a name, in `scope` or the default one, or None."""
    with registry.switch_scope_and_registry(scope) as in_scope:
        return in_scope.get(name)


def cause_of(error: Exception) -> str:
    """An exception from mmdetection or a project's code, as the end of one of our messages."""
    if isinstance(error, ImportError):
        return import_failure(error)
    if isinstance(error, KeyError) and " is not in the " in str(error):
        name = str(error.args[0]).partition(" is not in the ")[0]
        return (
            f"nothing named {name} is registered. Check its spelling, or import its module in the "
            "config's custom_imports or with `setup=`"
        )
    if not str(error):  # mmdetection checks many values with a bare `assert`
        return f"{type(error).__name__} at {failing_line(error)}"
    return first_line(error)


def _require_a_model(cfg: Any, path: Path) -> None:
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
    """Import the config's `custom_imports` as mmengine would, but with our error messages."""
    wanted = cfg.get("custom_imports") or {}
    names = wanted.get("imports") or []
    for name in [names] if isinstance(names, str) else names:
        try:
            import_file_or_module(name)
        except InputError as error:
            if not wanted.get("allow_failed_imports"):
                raise InputError(f"Cannot load the config's custom_imports. {error}") from error


def _finding_packages() -> AbstractContextManager[Any]:
    """Find a base such as `mmdet::...` without `pkg_resources`, which mmengine alone would need."""
    if importlib.util.find_spec("pkg_resources"):
        return nullcontext()
    return patch.multiple(
        "mmengine.config.config",
        is_installed=lambda name: package_folder(name) is not None,
        get_installed_path=lambda name: str(package_folder(name) or name),
    )


def _apply_override(cfg: Any, key: str, value: Any) -> None:
    """Set a dotted key. A mapping is merged into the existing one, unless it has `_delete_`."""
    if key == "load_from" and value:
        raise InputError("A config's load_from is not read. Name the checkpoint in `weights=`.")
    *path, last = key.split(".")
    node = cfg
    for depth, name in enumerate(path):
        _check_name(node, name, path[:depth], is_last=False)
        index = _index(node, name)
        if isinstance(node[index], tuple):  # so that its items can be set
            node[index] = list(node[index])
        node = node[index]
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
    """Refuse a key that `node` lacks, unless it is an argument of the class that `node` builds."""
    advice = ""
    if isinstance(node, list):
        known = set(map(str, range(-len(node), len(node))))
    elif not path:
        known = {*node, *(_OPTIONAL_KEYS if is_last else ())}
    elif isinstance(node, Mapping):
        arguments = _arguments_of(node.get("type"))
        known = {*map(str, node), *(arguments if is_last else ())}
        if not arguments or name in arguments:
            advice = f" To add it, set {'.'.join(path)} to {{{name!r}: VALUE}}."
    else:
        known = set()
    if name not in known:
        raise unknown_key(".".join([*path, name]), suggestion(name, known) + advice)


def _arguments_of(kind: Any) -> set[str]:
    """The argument names of a mapping's `type`: a class, a function or a registered name."""
    from mmdet import registry

    if isinstance(kind, str):
        registries = (registry.MODELS, registry.TASK_UTILS, registry.TRANSFORMS, registry.DATASETS)
        kind = next(filter(None, (registered(one, kind) for one in registries)), None)
    return keywords_of(kind)


def notes_on_overrides(keys: Iterable[str]) -> list[str]:
    """A note on the overridden keys that change neither the model nor its resizing.

    A variable such as `test_pipeline` was copied into other keys as the config file ran.
    """
    idle = [key for key in keys if key.partition(".")[0] not in _USED_KEYS]
    if not idle:
        return []
    return [
        f"Setting {', '.join(idle)} changes neither the model nor its resizing. They come from the "
        "keys under model and test_dataloader.dataset.pipeline, which were filled in before."
    ]
