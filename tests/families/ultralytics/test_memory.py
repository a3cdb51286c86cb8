"""`fit` beside a real training step, for each task's assigner and loss."""

from itertools import pairwise

import pytest
from real_steps import fit_and_real, scattered_objects, write_objects
from yolo_models import LEVELS, NECK, write_model

import d2flops

SIZE = (160, 160)
NO_MOSAIC = {"mosaic": 0, "nc": 80}


def model_for(kind, folder):
    if kind != "segment26":
        return write_model(folder, kind)
    head = [*NECK, [LEVELS, 1, "Segment26", ["nc", 8, 16]]]
    return write_model(folder, "segment", head=head, end2end=True, reg_max=1)


@pytest.mark.slow
@pytest.mark.parametrize("counts", [[3, 2, 1], [200, 150, 100]], ids=["few", "hundreds"])
@pytest.mark.parametrize("kind", ["detect", "segment", "segment26", "pose", "obb", "v10", "rtdetr"])
def test_never_under_a_real_step_and_little_over(kind, counts, tmp_path):
    ours, real = fit_and_real(model_for(kind, tmp_path), NO_MOSAIC, SIZE, counts, tmp_path)
    assert real <= ours <= 1.15 * real


@pytest.mark.slow
def test_the_peak_grows_in_step_with_the_batch(tmp_path):
    """From some size on, the assigner's tensors are too large to compute and keep only shapes."""
    size, model = (640, 640), write_model(tmp_path, "segment")
    data = write_objects(tmp_path / "a.json", size, [scattered_objects(size, 60, 0)])
    model = d2flops.Model(model, overrides=NO_MOSAIC)
    answers = {n: d2flops.fit(model, data, gpu_memory="1MB", batch_size=n) for n in (2, 8, 12, 32)}
    held = [(n, answer.to_dict()["split"]["activations"]) for n, answer in answers.items()]
    slopes = [(more - less) / (m - n) for (n, less), (m, more) in pairwise(held)]
    assert max(slopes) < 1.05 * min(slopes)
    assert not any("guess" in str(answer) for answer in answers.values())


def test_one_object_does_not_match_every_anchor(tmp_path):
    """A real step takes 0.24 GiB. With a mask for every anchor, it would take over 4."""
    data = write_objects(tmp_path / "a.json", SIZE, [scattered_objects(SIZE, 1, 0)])
    settings = {"gpu_memory": "1MiB", "batch_size": 1, "precision": "fp32"}
    assert d2flops.fit("ultralytics:yolov8n-seg", data, **settings).peak < 0.4 * 2**30
