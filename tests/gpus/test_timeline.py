"""The price of kernels, against arithmetic and against a plain loop over a host and a GPU."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from d2flops.gpus.cards import Card, known_cards
from d2flops.gpus.kernels import Kernel, Launches, Wait
from d2flops.gpus.kinds import EFFICIENCIES, Kind, arithmetic_of
from d2flops.gpus.timeline import Work, times_of

# In a millisecond it moves 10^6 bytes, or does 10^9 FLOPs in fp32.
CARD = Card("Test", 1, 1, fp32_tflops=1, half_tflops=8, tf32_tflops=2, data_sheet="")
IDEAL = {name: 1 for pair in EFFICIENCIES.values() for name in pair}
IDEAL |= dict.fromkeys(("depth", "width", "kernel_us", "launch_us", "view_us"), 0)
WAIT = Wait("", "a.py:1", "")
IMAGE = (1, 8, 4, 4)


def times(*runs, **constants):
    work = Work.of([Launches(tuple(steps)) for steps in runs])
    return list(times_of(work, CARD, IDEAL | constants).sum(axis=1))


def test_a_kernel_takes_the_longer_of_its_arithmetic_and_its_traffic():
    product = Kernel("", "mm", 4 * 10**9, 3 * 10**6)
    assert times([product]) == pytest.approx([8, 0, 0])
    assert times([product], product=0.5) == pytest.approx([16, 0, 0])
    assert times([product._replace(is_half=True)]) == pytest.approx([0, 3, 0])
    convolution = product._replace(operator="convolution", shapes=(IMAGE, (8, 8, 3, 3), IMAGE))
    assert times([convolution]) == pytest.approx([4, 0, 0])  # in TF32
    assert times([convolution], depth=72, width=8) == pytest.approx([12, 0, 0])


KERNELS = st.builds(
    lambda moved, views: Kernel("", "add", 0, moved, host_operators=views),
    st.integers(1, 10**5),
    st.integers(0, 3),
)


@given(st.lists(st.lists(KERNELS | st.just(WAIT), max_size=20), min_size=1, max_size=3))
def test_the_slower_of_the_host_and_the_gpu_sets_the_pace(runs):
    total = 0
    for steps in runs:
        host = gpu = 0
        for step in steps:
            if step is WAIT:
                host = gpu = max(host + 0.03, gpu)
            else:
                host += 0.03 + 0.01 * step.host_operators
                gpu = max(host, gpu) + step.bytes_moved / 10**6 + 0.002
        total += gpu
    assert sum(times(*runs, launch_us=30, view_us=10, kernel_us=2)) == pytest.approx(total)


@pytest.mark.parametrize(
    ("weight", "output", "expected"),
    [
        ((6, 8, 3, 3), 6, (Kind.CONVOLUTION, 72, 6)),
        ((6, 8, 1, 1), 6, (Kind.POINTWISE_CONVOLUTION, 8, 6)),
        ((6, 4, 3, 3), 6, (Kind.GROUPED_CONVOLUTION, 36, 3)),
        ((8, 1, 3, 3), 8, (Kind.DEPTHWISE_CONVOLUTION, 9, 8)),
        ((8, 2, 2, 2), 2, (Kind.CONVOLUTION, 8, 8)),  # transposed
    ],
)
def test_kinds_of_convolution(weight, output, expected):
    kernel = Kernel("", "convolution", 1, 1, (IMAGE, weight, (1, output, 4, 4)))
    assert arithmetic_of(kernel)[:3] == expected


def test_every_card_has_the_same_few_constants_and_their_sources():
    cards, any_card = known_cards().cards, known_cards().any_card
    assert set(cards) >= {"v100", "t4", "a100", "h100", "rtx3090", "rtx4090", "rtx5090"}
    timed = [card.calibration for card in cards.values() if card.calibration]
    assert all(card.data_sheet for card in cards.values()) and all(one.sources for one in timed)
    for one in (*timed, any_card):
        assert one.constants.keys() == IDEAL.keys() and one.range[0] < 1 < one.range[1]
        assert all(one.constants[name] <= 1 for name in IDEAL if IDEAL[name])
