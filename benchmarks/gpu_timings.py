"""Reading published GPU timings, for gpu_time.py. Each reader gives a `Timing` for each row."""

import csv
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import yaml

from d2flops.setting_types import parse_shape

# Of timm's many sizes of an architecture, this many are recorded.
SIZES_OF_AN_ARCHITECTURE = 4
MOST_MILLIONS_OF_PARAMETERS = 350
_SCHEDULE = re.compile(r"[_-](\dx|\d+e|ms(-[\d-]*\d)?|mstrain|poly)(?=[_.-]|$)")


class Case(NamedTuple):
    """A model and how it ran."""

    model: str
    #: None means a typical image of COCO, resized as the model does it.
    shape: tuple[int, int] | None = None
    batch_size: int = 1
    precision: str = "fp32"
    training: bool = False
    #: Overrides, each as KEY=VALUE.
    overrides: tuple[str, ...] = ()


class Timing(NamedTuple):
    """How long a case took."""

    source: str
    gpu: str
    #: Models that share this are left out of a fit together.
    architecture: str
    case: Case
    ms: float

    @property
    def is_of_a_detector(self) -> bool:
        """Whether it is one of detectron2's or mmdetection's models, in inference."""
        prefix, colon, _ = self.case.model.partition(":")
        return (prefix == "mmdet" or not colon) and not self.case.training


def read_timings(path: Path) -> list[Timing]:
    """The timings in a file, or in a folder of mmdetection's configs."""
    if path.is_dir():
        return _once_each(t for file in sorted(path.glob("*/metafile.yml")) for t in _mmdet(file))
    if path.suffix == ".md":
        return _once_each(_detectron2(path))
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    return list(_timm(path, rows) if "infer_step_time" in rows[0] else map(_own_row, rows))


def _once_each(timings: Iterator[Timing]) -> list[Timing]:
    """Keep the first of the models that differ only in how long they were trained."""
    first: dict[Case, Timing] = {}
    for one in timings:
        first.setdefault(one.case._replace(model=_SCHEDULE.sub("", one.case.model)), one)
    return list(first.values())


def _own_row(row: dict[str, str]) -> Timing:
    shape = parse_shape(row["shape"]) if row["shape"] else None
    case = Case(row["model"], shape, int(row["batch_size"]), row["precision"])
    case = case._replace(overrides=tuple(row["set"].split()))
    return Timing(row["source"], row["gpu"], row["architecture"], case, float(row["ms"]))


def _timm(path: Path, rows: list[dict[str, str]]) -> Iterator[Timing]:
    """A file named like benchmark-infer-amp-nchw-pt291-cu128-4090.csv."""
    import timm

    card = re.fullmatch(r"benchmark-infer-amp-nchw-.*?(\d{4})", path.stem)
    if card is None:
        raise SystemExit(f"{path} is not one of timm's files for eager AMP in NCHW on an RTX card.")
    by_architecture: dict[str, dict[str, dict[str, str]]] = {}
    for row in rows:
        is_small = float(row["param_count"] or "inf") < MOST_MILLIONS_OF_PARAMETERS
        if is_small and row["infer_step_time"] and timm.is_model(row["model"]):
            architecture = timm.models.model_entrypoint(row["model"]).__module__.split(".")[-1]
            by_architecture.setdefault(architecture, {}).setdefault(row["model"], row)
    for architecture, models in by_architecture.items():
        # A hash picks much the same models from each file, with no regard to their times.
        for name in sorted(models, key=lambda n: zlib.crc32(n.encode()))[:SIZES_OF_AN_ARCHITECTURE]:
            side, batch = (int(models[name][f"infer_{key}_size"]) for key in ("img", "batch"))
            case = Case(f"timm:{name}", (side, side), batch, "fp16")
            ms = float(models[name]["infer_step_time"])
            yield Timing("timm's results", f"rtx{card[1]}", architecture, case, ms)


def _detectron2(path: Path) -> Iterator[Timing]:
    """MODEL_ZOO.md, which has seconds for a step on 2 images and for inference on one."""
    for table in re.findall(r"(?s)<table>.*?</table>", path.read_text("utf-8")):
        headings = re.findall(r'<th valign="bottom">(.*?)</th>', table)[1:]
        for config, cells in re.findall(r'(?s)<a href="configs/(\S+?)\.yaml">(.*?)</tr>', table):
            if not config.startswith(("COCO-", "Misc/")):  # the others' images are not COCO's
                continue
            name = Path(config).name.removeprefix("scratch_")
            architecture = re.split("_[RX]_", name)[0].replace("cascade_mask", "cascade")
            values = re.findall(r'<td align="center">(.*?)</td>', cells)
            for heading, value in zip(headings, values, strict=False):
                if "time" in heading and value[:1].isdigit():
                    training = heading.startswith("train")
                    source = f"detectron2's zoo{', training' if training else ''}"
                    case = Case(config, batch_size=1 + training, training=training)
                    yield Timing(source, "v100", architecture, case, 1000 * float(value))


def _mmdet(path: Path) -> Iterator[Timing]:
    content = yaml.safe_load(path.read_bytes())
    for model in content.get("Models") or () if isinstance(content, dict) else content:
        for timed in (model.get("Metadata") or {}).get("inference time (ms/im)", ()):
            config = unquote(model["Config"]).removeprefix("configs/").removesuffix(".py")
            if config.endswith("coco") and isinstance(timed["value"], int | float):
                case = Case(f"mmdet:{config}", precision=timed["mode"].lower())
                source, gpu = "mmdetection's metafiles", timed["hardware"].lower()
                yield Timing(source, gpu, path.parent.name, case, timed["value"])
