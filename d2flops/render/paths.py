"""Keeping a machine's absolute paths, which name its user, out of what goes into a paper.

A saved report has its method as text alone, so paths are found by how they are written.
"""

import re
from collections import defaultdict
from os.path import commonprefix

# A slash that starts a word, but not a URL's, or else a Windows drive.
_ROOT = r"(?<![\w./\\~)\]-])(?:/(?!/)|[A-Za-z]:[/\\](?!/))"
# A folder's name has no space, or else is plain words such as "My Drive (2)".
_FOLDER = r"(?:[^\s/\\,;:=]+|[\w-]+(?: [\w()'-]+)+)[/\\]+"
_FOLDERS = re.compile(rf"{_ROOT}(?:(?:{_FOLDER})+(?=[^\s/\\,;:)])|(?=[^\W\d]))")


def without_folders(text: str) -> str:
    """The text with each absolute path cut to its last name."""
    return _FOLDERS.sub("", text)


def distinct_names(names: list[str]) -> list[str]:
    """Each name without its folders, but for those that tell it from another name."""
    alike = defaultdict(list)
    for name in names:
        alike[without_folders(name)].append(name)

    def shortened(name: str) -> str:
        others = alike[without_folders(name)]
        if len(set(others)) == 1:
            return without_folders(name)
        shared = len(commonprefix(others))
        for path in _FOLDERS.finditer(name):
            if path.start() <= shared <= path.end():
                end = max(name.rfind(slash, 0, shared) for slash in "/\\") + 1
                name = name[: path.start()] + name[max(end, path.start()) :]
                break
        return without_folders(name)

    return list(map(shortened, names))
