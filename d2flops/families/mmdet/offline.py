"""Keeping text models and their data pipelines from downloading tokenizers."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from d2flops.families.transformers.hub import hub_closed


@contextmanager
def kept_offline(may_download: bool) -> Iterator[None]:
    """Unless `may_download`, transformers and NLTK use only the files that are on this machine."""
    with ExitStack() as stack:
        if not may_download and "transformers" in sys.modules:  # no text model works without it
            stack.enter_context(hub_closed())
            if importlib.util.find_spec("nltk"):  # GLIP asks it to download for every caption
                stack.enter_context(patch("nltk.download", lambda *_, **__: False))
        yield
