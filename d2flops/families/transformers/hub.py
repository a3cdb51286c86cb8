"""Reading a folder or a repository of Hugging Face's hub: weights, a processor and a tokenizer.

`hub_closed` keeps transformers to the files that are already on this machine.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from torch import nn

from d2flops.errors import InputError, first_line

_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")


@dataclass(frozen=True)
class Repository:
    """The folder or repository that a model came from. `name` is empty if there is none."""

    name: str
    #: False for a model that the user loaded: only what is on this machine is read.
    may_download: bool = False

    def image_processor(self, config: Any) -> Any:
        """The saved image processor, or None."""
        import transformers

        try:
            with without_class_names(config) as arguments:
                if not arguments:
                    return self._read(transformers.AutoImageProcessor.from_pretrained)
                # transformers 4 applies arguments only after it has made the processor.
                cls = transformers.OneFormerImageProcessor
                return cls.from_dict(self._read(cls.get_image_processor_dict)[0] | arguments)
        except (OSError, ValueError):
            return None

    def tokenizer(self) -> Any:
        """The saved tokenizer, or None."""
        import transformers

        folder, is_a_folder = Path(self.name), os.path.isdir(self.name)
        if is_a_folder and not any(any(folder.glob(name)) for name in _TOKENIZER_FILES):
            return None
        try:
            tokenizer = self._read(transformers.AutoTokenizer.from_pretrained)
        except Exception as error:  # the library `tokenizers` raises no narrower class
            if not is_a_folder:
                return None
            cause = first_line(error)
            raise InputError(f"Cannot load the tokenizer in {folder}: {cause}") from error
        # Where it finds no vocabulary, transformers 5 makes a tokenizer that knows no word.
        return tokenizer if len(tokenizer) > len(set(tokenizer.all_special_ids)) else None

    def _read(self, reader: Callable[..., Any]) -> Any:
        if not self.name:
            raise FileNotFoundError("The model was built from a config.")
        return reader(self.name, trust_remote_code=False, local_files_only=not self.may_download)


@contextmanager
def without_class_names(config: Any) -> Iterator[dict[str, str]]:
    """Yield the arguments that keep OneFormer's image processor from downloading class names."""
    if config.model_type != "oneformer":
        yield {}
        return
    with TemporaryDirectory(prefix="d2flops-") as folder:
        Path(folder, "classes.json").write_text("{}")
        yield {"repo_path": folder, "class_info_file": "classes.json"}


def has_weights_here(source: str) -> bool:
    """Whether a folder, or this machine's copy of a repository, holds a checkpoint."""
    from huggingface_hub import try_to_load_from_cache

    folder = Path(source)
    if not folder.is_dir():
        if not isinstance(config := try_to_load_from_cache(source, "config.json"), str):
            return False
        folder = Path(config).parent
    return any(any(folder.glob(pattern)) for pattern in ("*.safetensors", "*.bin"))


def pretrained(
    cls: Any, source: str | None, config: Any, **keywords: Any
) -> tuple[nn.Module, set[str], list[str]]:
    """Call `from_pretrained`. Returns the model, the missing keys and the unexpected ones."""
    model, loading = cls.from_pretrained(
        source, config=config, output_loading_info=True, ignore_mismatched_sizes=True, **keywords
    )
    # transformers 4 lists the keys alone, and 5 gives each with its two shapes.
    resized = (key if isinstance(key, str) else key[0] for key in loading["mismatched_keys"])
    return model, {*loading["missing_keys"], *resized}, sorted(loading["unexpected_keys"])


@contextmanager
def hub_closed() -> Iterator[None]:
    """Within the block nothing is downloaded: a file that is not cached raises an `OSError`."""
    from huggingface_hub import constants

    with ExitStack() as stack:
        # Older versions read the flag once, for a session that they keep, and would stay closed.
        if hasattr(constants, "is_offline_mode"):
            stack.enter_context(patch.object(constants, "HF_HUB_OFFLINE", True))
        hub = sys.modules.get("transformers.utils.hub")
        if hasattr(hub, "_is_offline_mode"):  # transformers 4's own copy
            stack.enter_context(patch.object(hub, "_is_offline_mode", True))
        yield
