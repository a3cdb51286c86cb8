"""Capacity is an upper bound, or the report names the line where it may not be."""

import inspect
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from counting_cases import Net, conv, lin
from helpers import hidden_kernel, write_coco
from torch import nn

import d2flops

X = torch.randn(200, 16, generator=torch.Generator().manual_seed(0))
SCORING, HEAD = 200 * 16, 16 * 256


def scored(forward, **members):
    """`forward(m, x, scores)`. The head costs HEAD for each row."""
    layers = {"score": lin(16, 1), "head": lin(16, 256)}
    return Net(lambda m, x: forward(m, x, m.score(x)[:, 0]), **layers, **members)


def named(model, *samples):
    return d2flops.analyze_dataset(model, samples, mode="capacity").to_dict()["unknown_branches"]


def some_but_not_all(m, x, s):
    return m.head(x) if (s > 0).any() and not (s > 0).all() else x


def neither(m, x, s):
    first, second = bool(s.max() > 9), bool(s.min() < -9)
    return x if first or second else m.head(x)


def is_high(s):
    return bool(s.max() > 0)


def one_helper_twice(m, x, s):
    return m.head(x) if is_high(s) and not is_high(s - 9) else x


def second_of_a_loop(m, x, s):
    return m.head(x) if [bool(part.max() > 0) for part in s.chunk(3)] == [1, 0, 1] else x


def two_numbers_on_a_line(m, x, s):
    return m.head(x) if s.max().item() > 5 and s.min().item() < -5 else x


def a_narrow_range(m, x, s):
    mean = s.mean().item()
    return m.head(x) if 0.2 < mean < 0.4 else x


def one_class_of_several(m, x, s):
    return m.head(x) if int(s[:5].argmax()) == 3 else x


def kept_attend_to_dropped(m, x, s):
    count, order = int((s > 0).sum()), s.argsort()
    return x[order[:count]] @ x[order[count:]].T


def a_few_kept(m, x, s):
    return m.head(x) if m.least < (s > 2).sum() < m.most else x


def one_filter_closed(m, x, s):
    high, low = x[s > 0], x[s < -9]
    return high if len(low) else m.head(high)


def work_behind_a_guard(m, x, s):
    if s.max() > 9:
        return x
    if (s > 1e9).any():
        raise ValueError("diverged")
    return m.head(x)


def rows_from_a_table(m, x, s):
    return m.head(x[: int(torch.tensor([1, 50, 200])[s[:3].argmax()])])


def rows_written_to_a_table(m, x, s):
    table = torch.ones(3, dtype=torch.int64)
    table[s[:3].argmax()] = 200
    return m.head(x[: int(table[2])])


def mask_from_a_table(m, x, s):
    return m.head(x[(torch.arange(200) < torch.tensor([[1], [50], [200]]))[s[:3].argmax()]])


class KeepBright(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores):
        return hidden_kernel(lambda s: np.flatnonzero(s > 0.05), scores).long()


class RuledKeepBright(KeepBright):
    pass


d2flops.register_rule(RuledKeepBright, lambda call: 0)


@torch.library.custom_op("d2flops_tests::keep_dim", mutates_args=())
def keep_dim(scores: torch.Tensor) -> torch.Tensor:
    return torch.nonzero(scores < 0.5)[:, 0]


d2flops.register_rule(keep_dim, lambda call: 0)


@pytest.mark.parametrize(
    "forward",
    [
        some_but_not_all,
        neither,
        one_helper_twice,
        second_of_a_loop,
        two_numbers_on_a_line,
        a_narrow_range,
        one_class_of_several,
        kept_attend_to_dropped,
        a_few_kept,
        one_filter_closed,
        work_behind_a_guard,
        rows_from_a_table,
        rows_written_to_a_table,
        lambda m, x, s: m.head(x) if len(set(x.argmax(1).tolist())) > 2 else x,
        lambda m, x, s: m.head(x.repeat(2, 1) if s.max().item() == m.least * 0.7 else x),
        lambda m, x, s: m.head(x) if s.numpy().std() > 0.1 else x,
        lambda m, x, s: m.head(x[: int(((s > 0).sum() - (s > 1).sum()).abs())]),
        lambda m, x, s: m.head(x[: F.one_hot(x.argmax(1)).shape[1]]),
        lambda m, x, s: m.head(x.tensor_split(s.argmax()[None])[0]),
        lambda m, x, s: m.head(x[np.from_dlpack(s) > 0]),
        lambda m, x, s: m.head(x[KeepBright.apply(s)]),
        lambda m, x, s: m.head(x[RuledKeepBright.apply(s)]),
        lambda m, x, s: m.head(x[keep_dim(s)]),
        lambda m, x, s: m.head(x[hidden_kernel(lambda v: np.flatnonzero(v > 0), s).long()]),
    ],
)
def test_a_path_that_may_cost_more_is_named(forward):
    assert named(scored(forward, least=10, most=20), X)


def test_the_line_is_the_one_that_decides():
    (line,) = named(scored(one_filter_closed), X)
    assert f"test_bound.py:{inspect.getsourcelines(one_filter_closed)[1] + 1} " in line


def returns_if_empty(m, x, s):
    keep = s > 0
    return x[:0] if keep.sum() == 0 else m.head(x[keep])


def as_fcos_selects(m, x, s):
    """Giving the count another value than the filter's would drop the top-k."""
    keep = s > 0
    x, s, most = x[keep], s[keep], keep.sum().clamp(max=30)
    if keep.sum().item() > most.item():
        x = x[s.topk(most).indices]
    return m.head(x)


class SoftNMSop(torch.autograd.Function):
    """As mmcv's, which returns the boxes and their indices."""

    @staticmethod
    def forward(ctx, boxes, scores):
        kept = hidden_kernel(lambda s: np.flatnonzero(s > 0.05), scores).long()
        return boxes[kept], kept


@pytest.mark.parametrize(
    ("forward", "rows"),
    [
        (returns_if_empty, 200),
        (lambda m, x, s: m.head(x[s > 0]) if (s > 0).any() else x, 200),
        (lambda m, x, s: x if s.max().item() < 0.05 else m.head(x), 200),
        (lambda m, x, s: m.head(x) if float(s.max()) > 0.05 else m.head(x[:9]), 200),
        (lambda m, x, s: x if s.max().item() > m.head.in_features else m.head(x), 200),
        (as_fcos_selects, 30),
        (mask_from_a_table, 200),
        (lambda m, x, s: m.head(x[s.masked_fill(s < 0, -torch.inf).isinf()]), 200),
        (lambda m, x, s: m.head(x[:9][torch.where(s < 0, -torch.inf, s).topk(9)[0].isfinite()]), 9),
        (lambda m, x, s: m.head(x[SoftNMSop.apply(x, s)[1][:100]]), 100),
        (lambda m, x, s: m.head(SoftNMSop.apply(x, s)[0]), 200),
    ],
)
def test_a_bound_raises_no_warning(forward, rows):
    report = d2flops.analyze(scored(forward), X, mode="capacity")
    assert (report.macs, report.to_dict()["unknown_branches"]) == (SCORING + rows * HEAD, [])
    assert report.value_dependent_macs == rows * HEAD


class RefinesLargeImages(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.refine = conv(3, 4, 1), conv(4, 64, 3)

    def forward(self, x):
        y = self.conv(x)
        if y.max() > 100:
            return y
        return self.refine(y) if x.shape[2] == 24 else y


def test_the_warnings_do_not_depend_on_the_order_or_the_workers(tmp_path):
    sizes, model = [(16, 16), (24, 24), (32, 32)], RefinesLargeImages()
    found = [
        named(model, *(torch.rand(1, 3, *size) for size in order))
        for order in itertools.permutations(sizes)
    ]
    coco = write_coco(tmp_path, sizes, with_files=False)
    found += [d2flops.count(model, coco, workers=n).to_dict()["unknown_branches"] for n in (1, 3)]
    assert found == [found[0]] * 8 and len(found[0]) == 1


def test_a_trial_that_runs_on_and_on_is_stopped_and_named():
    steps = []

    def forward(m, x, s):
        for _ in range(0 if s.max() > 0 else 10**7):
            steps.append(1)
            x = x + 1
        return x

    assert named(scored(forward), X) and len(steps) < 10**5


def write_through_where(y):
    y[torch.where((y < 0).all(-1))] = 0


def scale_the_selected(y):
    y[y < 0] *= 0.1


def fill_by_index(y):
    y.index_fill_(0, (y[:, 0] < 0).nonzero().squeeze(1), 0)


@pytest.mark.parametrize("mode", ["measured", "capacity"])
@pytest.mark.parametrize(
    ("step", "dependent"),
    [
        (write_through_where, 0),
        (scale_the_selected, 0),
        (fill_by_index, 0),
        (lambda y: len(torch.where(y < 0)[0]), 320),
        (lambda y: y[y < 0].shape, 320),
        (lambda y: len(y[y.isfinite()]), 0),
        (lambda y: len(y[y.masked_fill(y < 0, -torch.inf).isfinite()]), 320),
        (lambda y: y.relu().to_sparse(), 320),
        (lambda y: nn.utils.rnn.pack_padded_sequence(y.T, y.argmax(1) + 1, False, False), 320),
        (lambda y: list(y[y[:, 0] < 9]), 320),
    ],
)
def test_a_selection_decides_only_once_its_length_matters(step, dependent, mode):
    def forward(m, x):
        step(y := m.first(x))
        return m.second(y)

    report = d2flops.analyze(
        Net(forward, first=lin(8, 8), second=lin(8, 8)), torch.randn(5, 8), mode=mode
    )
    assert report.value_dependent_macs == dependent


@pytest.mark.parametrize("name", ["target", "labels", "image_scale", "mask"])
@pytest.mark.parametrize("shape", [(1, 3, 16, 16), (256, 3)])
def test_a_second_image_is_pixels_whatever_its_name(name, shape):
    class Matcher(nn.Module):
        def __init__(self):
            super().__init__()
            self.encode, self.head = lin(3, 4), lin(4, 100)

        def forward(self, source, **second):
            points = self.encode(second[name].reshape(-1, 3))
            return self.head(points[points[:, 0] > 0.9])

    inputs = d2flops.Call(torch.rand(1, 3, 16, 16), **{name: torch.zeros(shape)})
    report = d2flops.analyze(Matcher(), inputs, mode="capacity")
    assert (report.macs, report.value_dependent_macs) == (256 * (12 + 400), 256 * 400)


def test_an_image_named_target_is_pixels_before_any_layer():
    model = Net(
        lambda m, x, y: m.head(y["target"][0, :, y["target"][0, 0] > 0.5].T), head=lin(3, 5)
    )
    inputs = torch.rand(1, 3, 8, 8), {"target": torch.zeros(1, 3, 8, 8)}
    assert d2flops.analyze(model, inputs, mode="capacity").macs == 64 * 15


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (
            lambda: torch.Generator().manual_seed(0),
            lambda g: int(torch.randint(1, 9, (), generator=g)),
        ),
        (lambda: np.random.default_rng(0), lambda g: int(g.integers(1, 9))),
        (lambda: np.random.RandomState(0), lambda g: g.randint(1, 9)),
        (lambda: random.Random(0), lambda g: g.randint(1, 8)),
    ],
)
def test_draws_from_a_models_own_generator_keep_samples_apart(make, draw, tmp_path):
    def forward(m, x):
        y = m.conv(x[:, :, : draw(m.generator)])
        return y[y > 0]  # so that there are trials, which must draw the same

    model, twin = Net(forward, conv=conv(3, 1, 1), generator=make()), make()
    expected = sum(3 * 8 * draw(twin) for _ in range(10)) / 10
    coco = write_coco(tmp_path, [(8, 8)] * 9 + [(9, 8)], with_files=False)
    for report in (
        d2flops.analyze_dataset(model, [torch.rand(1, 3, 8, 8)] * 10, mode="capacity"),
        d2flops.count(model, coco, workers=2),
    ):
        assert (report.macs.mean, report.to_dict()["unknown_branches"]) == (expected, [])


def test_sparse_inputs_of_one_shape_are_different_samples():
    model = Net(lambda m, x, edges: torch.sparse.mm(edges, x))
    samples = [(torch.ones(4, 5), torch.ones(4, 4).tril(k).to_sparse()) for k in (-3, 0)]
    assert d2flops.analyze_dataset(model, samples, mode="capacity").macs.mean == (1 + 10) * 5 / 2


def test_a_mask_and_its_opposite_cannot_both_keep_all():
    model = scored(lambda m, x, s: torch.cat([x[s > 0], x[~(s > 0)]]) + x)
    with pytest.raises(d2flops.Error, match=r"test_bound.py:\d+.*measured"):
        d2flops.analyze(model, X, mode="capacity")


def test_weights_that_decide_a_shape_are_not_called_exact():
    gate = nn.Parameter(torch.tensor([1.0, -1, 1]))
    model = Net(lambda m, x: m.fc(x[m.gate.sigmoid() > 0.5]), fc=lin(4, 5), gate=gate)
    for mode in ("measured", "capacity"):
        report = d2flops.analyze(model, torch.ones(3, 4), mode=mode)
        assert report.macs == 40 and "test_bound.py" in report.to_dict()["weight_branches"][0]
        assert "exact" not in str(report)
