"""`fit` warns of what `analyze` does, and its first sentences name what it had to guess."""

import pytest
import torch
from counting_cases import Net
from helpers import CONFIGS, hidden_kernel, small_torchvision_mask_rcnn, write_coco
from torch import nn

import d2flops

SETTINGS = {"gpu_memory": "1GiB", "batch_size": 2, "shape": (64, 64)}


def verdict_of(answer):
    return str(answer).splitlines()[1]


def test_a_plain_model_needs_no_guess():
    assert "guess" not in str(d2flops.fit(nn.Conv2d(3, 4, 1), **SETTINGS))


def test_json_and_csv_name_the_guesses_too(cli):
    ask = ("fit", "torchvision:resnet18", "--gpu-memory=1MiB", "--format")
    assert cli(*ask, "json").json["guesses"] == ["the image size"]
    assert "a guess at the image size" in cli(*ask, "csv").out


def test_a_branch_that_was_not_taken_is_named():
    def forward(m, x):
        y = m.stem(x)
        if y.sigmoid().max() > 0.9:
            return y.mean()
        return m.large(y).mean()

    model = Net(forward, stem=nn.Conv2d(3, 4, 1), large=nn.Conv2d(4, 64, 1))
    answer = d2flops.fit(d2flops.Model(model, inputs=["1x3xHxW"]), **SETTINGS)
    assert "guess" in verdict_of(answer) and "y.sigmoid().max() > 0.9" in verdict_of(answer)
    assert "need more memory" in answer.to_dict()["notes"][0]


def test_a_loop_around_a_layer_is_named():
    def forward(m, x):
        while (x > 0).any():
            x = m.refine(x)
        return x

    answer = d2flops.fit(Net(forward, refine=nn.Conv2d(3, 3, 1)), **SETTINGS)
    assert "while (x > 0).any()" in verdict_of(answer)


def test_a_filter_without_a_cap_is_named():
    def forward(m, x):
        y = m.stem(x).movedim(1, -1)
        return m.head(y[y[..., 0] > 0])

    answer = d2flops.fit(Net(forward, stem=nn.Conv2d(3, 4, 1), head=nn.Linear(4, 4)), **SETTINGS)
    assert "y[y[..., 0] > 0]" in verdict_of(answer) and "far less memory" in str(answer)


def test_an_unseen_kernel_is_named():
    class Hidden(nn.Conv2d):
        def forward(self, x):
            return hidden_kernel(lambda x, weight: x * weight.sum(), x, self.weight.detach())

    answer = d2flops.fit(nn.Sequential(Hidden(3, 3, 3), nn.Conv2d(3, 4, 1)), **SETTINGS)
    assert "a guess at the memory of Hidden" in verdict_of(answer)


def test_made_up_objects_are_a_guess(tmp_path):
    model, settings = small_torchvision_mask_rcnn(), {"gpu_memory": "1MiB", "batch_size": 2}
    assert "a guess at the objects" in verdict_of(d2flops.fit(model, **settings))
    assert "guess" not in verdict_of(d2flops.fit(model, write_coco(tmp_path), **settings))


@pytest.mark.detectron2
def test_a_projects_own_size_keys_are_named():
    def add(cfg):
        cfg.INPUT.TRAIN_SIDE = 1024

    model = d2flops.Model(CONFIGS / "retinanet_small.yaml", setup=[add])
    answer = d2flops.fit(model, gpu_memory="1MiB", batch_size=2)
    assert "the image size" in verdict_of(answer) and "INPUT.TRAIN_SIDE" in str(answer)
    assert "the image size" not in verdict_of(
        d2flops.fit(model, **SETTINGS | {"gpu_memory": 1 << 20})
    )


def test_a_refusal_advises_what_can_be_done():
    def forward(m, x):
        y = m.stem(x)
        return y.view(int(y.argmax()), -1) * torch.ones(7)

    with pytest.raises(d2flops.Error, match="test_guesses.py.*use `analyze` with"):
        d2flops.fit(Net(forward, stem=nn.Conv2d(3, 4, 1)), **SETTINGS)
