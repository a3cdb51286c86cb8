"""Recording the kernels of each timed case for gpu_time.py, and keeping them in a folder."""

import ast
import hashlib
import importlib.util
import json
import pickle
import sys
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from gpu_timings import Case

import d2flops
from d2flops.cli.console import quiet
from d2flops.errors import first_line
from d2flops.gpus.kernels import Launches
from d2flops.passes.gpu.kernel_pass import launches_of
from d2flops.planning.plan import planned
from d2flops.settings import Settings

CASES_FOR_A_POOL = 30
# Resized to a short side of 800, this has the mean area of COCO's images.
TYPICAL_IMAGE = {"id": 0, "height": 450, "width": 640}
# The same at 720, the middle of the short sides that detectron2 trains on.
TYPICAL_IN_TRAINING = (720, 1024)


def recordings(cases: Iterable[Case], folder: Path) -> dict[Case, Launches]:
    """Those in the folder, and any other whose library is installed."""
    folder.mkdir(parents=True, exist_ok=True)
    cases = list(dict.fromkeys(cases))
    missing = [case for case in cases if not _file(folder, case).exists() and _can_build(case)]
    for start in range(0, len(missing), CASES_FOR_A_POOL):  # new workers give the memory back
        with ProcessPoolExecutor() as pool:
            list(pool.map(partial(_save, folder), missing[start : start + CASES_FOR_A_POOL]))
    files = {case: _file(folder, case) for case in cases}
    return {case: pickle.loads(file.read_bytes()) for case, file in files.items() if file.exists()}


def _file(folder: Path, case: Case) -> Path:
    return folder / f"{hashlib.sha1(repr(case).encode()).hexdigest()}.pickle"


def _can_build(case: Case) -> bool:
    prefix, colon, _ = case.model.partition(":")
    return importlib.util.find_spec(prefix if colon else "detectron2") is not None


def _save(folder: Path, case: Case) -> None:
    try:
        with quiet(verbose=False), TemporaryDirectory() as scratch:
            launches = _record(case, Path(scratch))
    except d2flops.Error as error:
        print(f"Left out {case.model}: {first_line(error)}", file=sys.stderr, flush=True)
    else:
        _file(folder, case).write_bytes(pickle.dumps(launches))


def _record(case: Case, scratch: Path) -> Launches:
    name, overrides = case.model, dict(text.split("=") for text in case.overrides)
    if name.startswith("transformers:"):
        name, overrides = _saved_config(name.partition(":")[2], overrides, scratch), {}
    options = {"mode": "capacity", "precision": case.precision, "training": case.training}
    shape = case.shape or (TYPICAL_IN_TRAINING if case.training else None)
    if name.startswith("timm:"):  # a batch of 1,024 is made far sooner in one piece
        model = d2flops.Model(name, inputs=[f"{case.batch_size}x3xHxW"])
    else:
        model, options["batch_size"] = d2flops.Model(name, overrides=overrides), case.batch_size
    (data := scratch / "image.json").write_text(json.dumps({"images": [TYPICAL_IMAGE]}))
    settings = Settings(data=None if shape else data, shape=shape, workers=1, **options)
    with planned([model], settings) as (plan,):
        return launches_of(plan)[0]


def _saved_config(class_name: str, overrides: dict[str, str], folder: Path) -> str:
    """The name of a model of that class of transformers, whose config is otherwise the default."""
    import transformers

    values = {key: ast.literal_eval(text) for key, text in overrides.items()}
    config = getattr(transformers, class_name).config_class(architectures=[class_name], **values)
    config.save_pretrained(folder / "model")
    return f"hf:{folder / 'model'}"
