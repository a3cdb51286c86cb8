"""Random models, made of blocks with filters, branches, caches and shared state."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import d2flops

WIDTH = 4
SHARED = {"rows": 0}


@functools.lru_cache
def positions(rows):
    return torch.ones(rows, WIDTH) @ torch.eye(WIDTH)


def dense(block, x):
    return block.fc(x).tanh()


def pad_and_remember(block, x):
    SHARED["rows"] = len(x)
    return F.pad(x, (0, 0, 0, -len(x) % 8))


def crop_to_the_remembered(block, x):
    return block.fc(x[: SHARED["rows"]])


def cached_by_a_function(block, x):
    return x + positions(SHARED["rows"]).sum(0)


def cached_on_the_module(block, x):
    if not hasattr(block, "table"):
        block.table = block.fc(torch.ones(3, WIDTH))
    return x + block.table[0]


def attends_to_itself(block, x):
    return (x @ x.T).softmax(-1) @ x


def filtered(block, x):
    return block.fc(x[x[:, 0] > block.threshold])


def top_k(block, x):
    return block.fc(x[x[:, 1].topk(min(len(x), block.k)).indices])


def at_the_kth_score(block, x):
    scores = x[:, 1] + torch.arange(len(x)) * 1e-3  # no ties
    if len(x) > block.k:
        x = x[scores >= scores.kthvalue(len(x) - block.k + 1).values.item()]
    return block.fc(x)


def writes_through_indices(block, x):
    x = x.clone()
    x[torch.where(x[:, 2] > block.threshold)] = 0
    return block.fc(x)


def early_exit(block, x):
    return x if (x[:, 0] > block.threshold).any() else block.fc(block.fc(x))


def guarded(block, x):
    return block.fc(x) if (x[:, 0] > block.threshold).any() else x


def dearer_when_large(block, x):
    if x.sum() > block.threshold:
        return x
    return block.fc(x) if len(x) > 6 else x


def kept_against_dropped(block, x):
    count = int((x[:, 3] > block.threshold).sum())
    return x + (x[:count] @ x[count:].T).sum() * 1e-3


def gated_by_a_table(block, x):
    return block.fc(x[: int(torch.tensor([1, 3, 9, 2])[x.sum(0).argmax()])])


STEPS = [
    dense,
    pad_and_remember,
    crop_to_the_remembered,
    cached_by_a_function,
    cached_on_the_module,
    attends_to_itself,
    filtered,
    top_k,
    at_the_kth_score,
    writes_through_indices,
    early_exit,
    guarded,
    dearer_when_large,
    kept_against_dropped,
    gated_by_a_table,
]


class Block(nn.Module):
    def __init__(self, step, threshold, k):
        super().__init__()
        self.step, self.threshold, self.k = step, threshold, k
        self.fc = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.step(self, x)


class RandomModel(nn.Sequential):
    def forward(self, x):
        SHARED["rows"] = len(x)
        return super().forward(x)


BLOCKS = st.tuples(
    st.sampled_from(STEPS), st.sampled_from([-0.5, 0.0, 0.5, 3.0]), st.integers(1, 6)
)


def fixed(report):
    return report.macs - report.value_dependent_macs


@settings(max_examples=60)
@given(
    st.lists(BLOCKS, min_size=1, max_size=5),
    st.lists(st.integers(1, 12), min_size=2, max_size=4),
    st.randoms(use_true_random=False),
)
def test_what_holds_for_every_model(blocks, rows, rng):
    torch.manual_seed(rng.randrange(1000))
    model = RandomModel(*(Block(*settings) for settings in blocks))
    samples = [torch.randn(n, WIDTH) for n in [*rows, rows[0]]]
    alone = {
        mode: [d2flops.analyze(model, x, mode=mode) for x in samples]
        for mode in ("measured", "capacity")
    }
    for real, most in zip(alone["measured"], alone["capacity"], strict=True):
        assert fixed(most) == fixed(real)
        assert most.macs >= real.macs or most.to_dict()["unknown_branches"]
    rng.shuffle(samples)
    for mode, reports in alone.items():
        together = d2flops.analyze_dataset(model, samples, mode=mode)
        assert together.macs.mean * len(samples) == pytest.approx(sum(r.macs for r in reports))
        lines = {line for report in reports for line in report.to_dict()["unknown_branches"]}
        assert set(together.to_dict()["unknown_branches"]) == lines
