"""Recognising a deployed model's file, without loading it."""

import os
import zipfile
from pathlib import Path

from d2flops.errors import InputError

_RUN_OUTSIDE_TORCH = {
    ".onnx": "an ONNX model",
    ".ort": "an ONNX Runtime model",
    ".engine": "a TensorRT engine",
    ".plan": "a TensorRT engine",
    ".trt": "a TensorRT engine",
    ".tflite": "a LiteRT model",
    ".pte": "an ExecuTorch program",
    ".mlmodel": "a Core ML model",
    ".mlpackage": "a Core ML model",
}
_SUFFIXES = (".pt2", ".torchscript", *_RUN_OUTSIDE_TORCH)


def _members(path: Path) -> list[str]:
    """The names in a zip archive. Empty for anything else."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except (OSError, ValueError, zipfile.BadZipFile):
        return []


def is_torchscript(path: Path) -> bool:
    return any(name.partition("/")[2] == "constants.pkl" for name in _members(path))


def is_deployed(name: str) -> bool:
    path = Path(os.path.expanduser(name))
    return path.suffix.lower() in _SUFFIXES or is_torchscript(path)


def refuse_if_torch_cannot_count(path: Path) -> None:
    kind = _RUN_OUTSIDE_TORCH.get(path.suffix.lower())
    if kind is None and any("/aotinductor/" in f"/{name}" for name in _members(path)):
        kind = "a package that AOTInductor compiled"
    if kind is not None:
        raise InputError(
            f"{path} is {kind}, which runs outside torch's operators and cannot be counted. Name "
            "the model that it was made from, or save that with torch.export.save as a .pt2 file."
        )
    if not os.path.isfile(path):
        raise InputError(f"There is no file {path}. Check the path.")
