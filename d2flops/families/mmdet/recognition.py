"""Telling mmdetection's config files from others by their text, without running them."""

import os
import re
from pathlib import Path

_MOST_BYTES = 1 << 21
_DETECTRON2S = re.compile(r"^\s*(from|import)\s+detectron2\b|\b_target_\b", re.MULTILINE)
_INHERITS_OR_HAS_A_SCOPE = r"^(_base_|default_scope)\s*[=:]"
# In each, the last sign is a model that is a plain mapping with a `type`.
_PYTHON = re.compile(
    rf"{_INHERITS_OR_HAS_A_SCOPE}|^with\s+read_base\(\)"
    r"""|^model\s*=\s*(dict\(|\{)[\s\S]*?(\btype\s*=|["']type["']\s*:)""",
    re.MULTILINE,
)
_YAML = re.compile(
    rf"{_INHERITS_OR_HAS_A_SCOPE}|^model:[ \r]*\n( .*\n)*? {{1,4}}type:", re.MULTILINE
)
_SIGNS = {".py": _PYTHON, ".yaml": _YAML, ".yml": _YAML}


def is_its_config(name: str) -> bool:
    path = os.path.expanduser(name)
    signs = _SIGNS.get(Path(path).suffix.lower())
    if signs is None or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            text = file.read(_MOST_BYTES).decode("utf-8-sig", "replace")
    except OSError:  # the family that takes what is left says why
        return False
    return bool(signs.search(text)) and not _DETECTRON2S.search(text)
