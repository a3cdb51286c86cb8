"""The YAML of a table file, whose scalars keep their spelling: a table shows 41.20 as typed."""

from pathlib import Path
from typing import Any

import yaml

from d2flops.data.parsers import SAFE_LOADER, read_yaml


class Spelled(str):
    """The text of a scalar that YAML reads as a number or a boolean, which is in `value`."""

    value: Any


class _Loader(SAFE_LOADER):
    """Builds `Spelled` scalars, and refuses a repeated key, of which PyYAML keeps the last."""

    def construct_spelled(self, node: yaml.ScalarNode) -> Spelled:
        spelled = Spelled(node.value)
        spelled.value = SAFE_LOADER.yaml_constructors[node.tag](self, node)
        return spelled

    def construct_document(self, node: yaml.Node) -> Any:
        _refuse_repeated_keys(node)
        return super().construct_document(node)


for _tag in ("int", "float", "bool"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_spelled)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_scalar)


def _refuse_repeated_keys(node: yaml.Node) -> None:
    seen = set()
    for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is repeated", key.start_mark)
            seen.add(key.value)
    for child in node.value if isinstance(node, yaml.CollectionNode) else ():
        _refuse_repeated_keys(child[1] if isinstance(child, tuple) else child)


def with_values(content: Any) -> Any:
    """A copy of `content` with each `Spelled` replaced by its value."""
    if isinstance(content, list):
        return list(map(with_values, content))
    if isinstance(content, dict):
        return {with_values(key): with_values(value) for key, value in content.items()}
    return content.value if isinstance(content, Spelled) else content


def read_spelled(path: Path) -> Any:
    """The file's content, with a `Spelled` for each number and boolean."""
    return read_yaml(path, _Loader)
