"""Finding the configs and checkpoints of detectron2's model zoo."""

import importlib.util
import sys
import types
from pathlib import Path

from d2flops.errors import InputError, suggestion

_SUFFIXES = (".yaml", ".yml", ".py")
INSTALL = "It is not on PyPI: use environment.yml, or `conda install -c conda-forge detectron2`."


def zoo_folder() -> Path | None:
    """The folder of the zoo's configs, found without `model_zoo`, which needs `pkg_resources`."""
    spec = importlib.util.find_spec("detectron2")
    if spec is None or spec.origin is None:
        return None
    package = Path(spec.origin).parent
    folders = (package / "model_zoo" / "configs", package.parent / "configs")
    return next((folder for folder in folders if folder.is_dir()), None)


def import_model_zoo() -> None:
    """Import `model_zoo`, giving it the one function of `pkg_resources` that it uses."""
    if "pkg_resources" in sys.modules:
        return
    substitute = sys.modules["pkg_resources"] = types.ModuleType("pkg_resources")
    folder = zoo_folder() or Path()
    vars(substitute)["resource_filename"] = lambda _, name: str(folder.parent / name)
    try:
        importlib.import_module("detectron2.model_zoo")
    finally:
        del sys.modules["pkg_resources"]


def config_path(name: str) -> Path:
    """The file itself, or the config that has this name in the zoo."""
    path, zoo = Path(name).expanduser(), zoo_folder()
    if path.is_file():
        if path.suffix.lower() not in _SUFFIXES:
            raise InputError(
                f"{name} is not a config: a model is named by a .yaml or .py file. A checkpoint "
                "goes in `weights=`."
            )
        return path
    if zoo is None:
        hint = (
            "" if path.suffix.lower() in _SUFFIXES else f" A zoo name needs detectron2. {INSTALL}"
        )
        raise InputError(f"There is no config file {name}. Check the path.{hint}")
    for suffix in ("", *_SUFFIXES):
        if (zoo / (name + suffix)).is_file():
            return zoo / (name + suffix)
    names = {
        config.relative_to(zoo).with_suffix("").as_posix()
        for config in zoo.rglob("*")
        if config.suffix in _SUFFIXES
    }
    hint = suggestion(name, names) if path.suffix.lower() not in _SUFFIXES else ""
    raise InputError(
        f"There is no config file or zoo model {name}."
        + (hint or " Check the path. Other libraries' models have a prefix, as in timm:resnet18.")
    )


def published_checkpoint(path: Path) -> str | None:
    """The URL of a zoo config's trained weights."""
    folder = zoo_folder()
    if folder is None or not path.resolve().is_relative_to(folder.resolve()):
        return None
    import_model_zoo()
    from detectron2.model_zoo import get_checkpoint_url

    try:
        return get_checkpoint_url(path.resolve().relative_to(folder.resolve()).as_posix())
    except RuntimeError:
        return None
