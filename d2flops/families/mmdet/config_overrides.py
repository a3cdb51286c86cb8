"""Setting a config's keys as mmdetection's own tools do, but refusing those that nothing reads."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from d2flops.errors import InputError, UnknownNameError, suggestion
from d2flops.families.importing.user_code import parameters_of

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
