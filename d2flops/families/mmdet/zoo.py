"""The configs that come with mmdetection, and their published checkpoints."""

import importlib.util
from pathlib import Path

import yaml

from d2flops.errors import InputError, UnknownNameError, suggestion

_SUFFIXES = (".py", ".yaml", ".yml", ".json")


def package_folder(name: str) -> Path | None:
    """The folder of an installed package, found without importing it."""
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def bundled_folder() -> Path | None:
    """The folder of mmdetection's configs: inside the package in a wheel, beside it in a clone."""
    if (package := package_folder("mmdet")) is None:
        return None
    folders = (package / ".mim" / "configs", package.parent / "configs")
    return next((folder for folder in folders if folder.is_dir()), None)


def find_config(name: str) -> Path:
    """The file `name`, or else the bundled config whose path ends in `name`. .py is optional."""
    path, folder = Path(name).expanduser(), bundled_folder()
    if path.is_file():
        if path.suffix not in _SUFFIXES:
            raise InputError(
                f"{name} is not a config: an mmdetection model is named by a .py file. A "
                "checkpoint goes in `weights=`."
            )
        return path
    if folder is None:
        raise InputError(f"There is no config file {name}, and this mmdet came without configs.")
    known = {file.relative_to(folder).with_suffix("").as_posix() for file in folder.rglob("*.py")}
    wanted = name.removeprefix("configs/").removesuffix(".py")
    found = sorted(known & {wanted} or (one for one in known if one.endswith(f"/{wanted}")))
    if len(found) == 1:
        return folder / f"{found[0]}.py"
    if found:
        raise InputError(f"Several of mmdetection's configs are {name}: {', '.join(found[:4])}.")
    if "/" not in wanted:
        known = {one.rpartition("/")[2] for one in known}
    hint = suggestion(wanted, known) or f" Check the path, or look in {folder}."
    raise UnknownNameError(f"There is no config file or mmdetection config {name!r}.{hint}")


def published_url(config: Path) -> str | None:
    """The URL of a bundled config's trained weights, from the metafile.yml of its method."""
    folder = bundled_folder()
    if folder is None or not config.resolve().is_relative_to(folder.resolve()):
        return None
    inside = config.resolve().relative_to(folder.resolve())
    metafile = folder / inside.parts[0] / "metafile.yml"
    content = yaml.safe_load(metafile.read_bytes()) if metafile.is_file() else {}
    models = content if isinstance(content, list) else content.get("Models")
    own = (model for model in models or () if model.get("Config") == f"configs/{inside.as_posix()}")
    return next(filter(None, (model.get("Weights") for model in own)), None)
