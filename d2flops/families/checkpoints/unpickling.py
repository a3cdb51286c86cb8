"""Reading the tensors out of a pickle without running any code that it names.

torch's own safe loader goes first. It refuses a checkpoint that holds a NumPy scalar or a config,
as detectron2's do. In ours those load as inert objects, and only tensors, arrays and
containers are real.
"""

import io
import pickle
import tarfile
import types
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch


class Inert:
    """Takes the place of any class or function that is not needed for weights."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
        return object.__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.arguments = args

    def _ignore(self, *args: Any) -> None:
        pass

    __setstate__ = __setitem__ = __call__ = append = extend = add = _ignore


class _Dtype(Inert):
    """A NumPy dtype's name and byte order."""

    order: Any = "="

    def __setstate__(self, state: Any) -> None:  # type: ignore[override]
        self.order = state[1]


class PickledArray(Inert):
    """A NumPy array, rebuilt by us so that it cannot hold objects."""

    array: np.ndarray | None = None

    def __setstate__(self, state: Any) -> None:  # type: ignore[override]
        shape, dtype, is_fortran, content = state[-4:]
        self.array = _array(content, dtype, shape, "F" if is_fortran else "C")


def _array(content: Any, dtype: _Dtype, shape: Any, order: Any) -> np.ndarray | None:
    plain = np.dtype(str(dtype.arguments[0])).newbyteorder(dtype.order)
    if plain.kind not in "biufc":
        return None
    content = content.encode("latin1") if isinstance(content, str) else content
    return np.frombuffer(content, plain).reshape(shape, order=order).astype(plain.newbyteorder("="))


def _allowed(module: str, name: str) -> Any:
    """A safe substitute for a global that tensors, arrays or containers need, or else None."""
    if module.partition(".")[0] == "numpy":
        return {"dtype": _Dtype, "_reconstruct": PickledArray, "_frombuffer": _array}.get(name)
    if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
        return vars(torch)[name]
    if module == "torch._utils" and name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        return lambda *args: getattr(torch._utils, name)(*args)
    if module == "torch._utils" and name.startswith("_rebuild_parameter"):
        return lambda tensor, *_: tensor
    return {
        ("collections", "OrderedDict"): OrderedDict,
        ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
        ("torch", "Size"): tuple,
        ("torch.storage", "_load_from_bytes"): lambda content: _torch_load(io.BytesIO(content)),
    }.get((module, name))


class _Unpickler(pickle.Unpickler):
    """Builds what `_allowed` lists, and an inert object for anything else."""

    def find_class(self, module: str, name: str) -> Any:
        # A new class each time, since a pickle can set attributes on what it is given.
        return _allowed(module, name) or type("Inert", (Inert,), {})


def _is_tar(file: BinaryIO) -> bool:
    """Whether the file is in torch's oldest format, a tar archive, going by its first block."""
    file.seek(0)
    try:
        tarfile.TarInfo.frombuf(file.read(tarfile.BLOCKSIZE), "latin1", "strict")
    except tarfile.HeaderError:
        return False
    return True


def _refuse_code(file: BinaryIO) -> None:
    """Raise for the two formats that bypass any unpickler, and old torch's `weights_only` too."""
    if _is_tar(file):
        raise ValueError("it is a tar archive, which torch cannot read safely")
    file.seek(0)
    if file.read(2) == b"PK":
        with zipfile.ZipFile(file) as archive:
            if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
                raise ValueError("it is a TorchScript archive, which holds code")


def _torch_load(file: BinaryIO) -> Any:
    _refuse_code(file)
    try:
        file.seek(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of pickle protocols that it may not know
            return torch.load(file, "cpu", weights_only=True)
    except Exception:  # ours reads more, and a broken file fails there again
        file.seek(0)
    restricted = types.ModuleType("restricted_pickle")
    vars(restricted).update(Unpickler=_Unpickler, load=lambda f, **kw: _Unpickler(f, **kw).load())
    return torch.load(file, "cpu", pickle_module=restricted, weights_only=False)


def unpickle(path: Path, trusted: bool) -> Any:
    with path.open("rb") as file:
        start, magic = file.read(32), torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
        if start.startswith(b"PK") or magic in start or _is_tar(file):
            return torch.load(path, "cpu", weights_only=False) if trusted else _torch_load(file)
        file.seek(0)
        return (pickle.Unpickler if trusted else _Unpickler)(file, encoding="latin1").load()
