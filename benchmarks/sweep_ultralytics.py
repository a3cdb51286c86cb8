"""Count each of Ultralytics' bundled YAML files, and print what each leaves uncounted."""

import sys
from collections.abc import Iterator

from sweeping import Case, sweep

import d2flops
from d2flops.families.ultralytics.config import bundled_files, names_of
from d2flops.families.ultralytics.offline import kept_offline


def cases() -> Iterator[Case]:
    """Each file at its smallest scale. A classifier keeps its own size."""
    for file in bundled_files():
        name = names_of(file)[0]
        yield Case(
            d2flops.Model(f"ultralytics:{name}", label=name), None if "-cls" in name else (640, 640)
        )


if __name__ == "__main__":
    with kept_offline():
        sys.exit(sweep(cases(), __doc__))
