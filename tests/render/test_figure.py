"""The figure of accuracy against cost, read back from its SVG."""

import json
import re
from itertools import combinations
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from helpers import TESTS, TINY
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.transforms import Bbox
from user_models import with_uncounted

import d2flops
from d2flops.render.writers.label_places import places_for

SAVED = str(TESTS / "reports" / "schema_1.json")


def quoted(label, ap, macs, series=None, **values):
    return {"label": label, "series": series, "values": {"AP": ap, "macs": f"{macs} G", **values}}


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    path = tmp_path_factory.mktemp("figure") / "figure.svg"

    def draw(*rows, **top):
        d2flops.table({"rows": rows, **top}).save(path)
        return ElementTree.parse(path)

    return draw


def texts(svg):
    return [text.text for text in svg.iterfind(".//{*}text")]


def best(svg):
    """The positions of the ringed points."""
    ids = (group.get("id", "") for group in svg.iterfind(".//{*}g"))
    return [int(name[5:]) for name in ids if name.startswith("best-")]


def test_points_labels_lines_and_best_trade_offs(drawn):
    ours = {"label": "Ours", "model": SAVED, "values": {"AP": "37.9 ± 0.2"}}  # 3.84 G
    family = [quoted("L", 44, 30, "Net"), quoted("S", 36, 10, "Net"), quoted("M", 42, 20, "Net")]
    svg = drawn(ours, *family, quoted("Slow", 42, 25), headings={"AP": "Box AP"})
    assert {"Ours", "L†", "S†", "M†", "Slow†", "Net", "Box AP", "MACs (G)"} <= set(texts(svg))
    assert best(svg) == [0, 1, 3]
    line = svg.find(".//{*}g[@id='series-0']/{*}path").get("d")
    x, y = np.array(re.findall(r"[\d.]+", line), float).reshape(3, 2).T
    assert (x[1] - x[0]) / (x[2] - x[0]) == pytest.approx((20 - 10) / (30 - 10))
    assert (y[1] - y[0]) / (y[2] - y[0]) == pytest.approx((42 - 36) / (44 - 36))


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), min_size=1, max_size=6))
def test_the_best_are_those_that_a_walk_up_the_costs_finds(drawn, points):
    records, highest = set(), 0
    for macs, ap in sorted(points, key=lambda point: (point[0], -point[1])):
        if ap > highest:
            records, highest = records | {(macs, ap)}, ap
    svg = drawn(*(quoted("a", ap, macs) for macs, ap in points))
    assert best(svg) == [number for number, point in enumerate(points) if point in records]


@pytest.mark.parametrize("name", ["fps", "Images/s"])
def test_more_speed_is_cheaper(drawn, name):
    rows = [quoted("Fast", 40, 2, **{name: 60}), quoted("Slow", 40, 1, **{name: 30})]
    assert best(drawn(*rows, cost=name)) == [0]


def test_a_lower_bound_is_marked_and_beats_nothing(drawn):
    lacking = {"label": "Gap", "model": with_uncounted(), "shape": (2, 2), "values": {"AP": 50}}
    svg = drawn(lacking, quoted("Whole", 40, 1))
    assert "Gap (cost ≥)" in texts(svg) and best(svg) == [1]


@pytest.mark.parametrize("name", ["mAP50-95", "box AP", "APbox", "Top-1 (%)", "mIoU", "bbox_mAP"])
def test_the_column_of_accuracy_is_known_by_its_name(drawn, name):
    values = {"Epochs": 12, "Shape": 640, "Top-1 error": 20, name: 40, "macs": "1 G"}
    assert name in texts(drawn({"label": "A", "values": values}))


def test_labels_stay_text_whatever_the_users_style(drawn):
    label = r"$\bad{ <b> & 5$"
    with matplotlib.rc_context({"text.usetex": True}):
        svg = drawn(quoted(label, 40, 1, "_hidden"), headings={"AP": "$AP^b$"})
        assert matplotlib.rcParams["text.usetex"]
    assert {f"{label}†", "_hidden", "$AP^b$"} <= set(texts(svg))


@settings(max_examples=10)
@given(st.sets(st.tuples(st.integers(1, 8), st.integers(1, 6)), min_size=2, max_size=8))
def test_labels_are_within_the_frame_and_apart(spots):
    frame, centres = Bbox([(0, 0), (210, 140)]), np.array(sorted(spots)) * (23, 20)
    boxes = [
        place.box for place in places_for([np.array([40, 7])] * len(spots), centres, [], frame)
    ]
    assert all(frame.count_contains(box.padded(-0.5).corners()) == 4 for box in boxes)
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert not any(box.count_contains(centres) for box in boxes)


@pytest.mark.parametrize(
    ("values", "top", "output", "words"),
    [
        ({}, {}, "figure.pdf", ["column of accuracy", "AP: 37.9"]),
        ({"Epochs": 12}, {}, "figure.svg", ["`accuracy: Epochs`"]),
        ({"AP": "good"}, {}, "figure.svg", ["column of accuracy"]),
        ({"AP": "good"}, {"accuracy": "AP"}, "page.html", ["column of accuracy"]),
        ({"AP": 40}, {"columns": ["AP"]}, "figure.pdf", ["a cost", "`columns`"]),
        ({"AP": 40}, {}, "figure.eps", [".pdf, .svg"]),
    ],
)
def test_a_figure_that_cannot_be_is_refused_before_any_model_is_built(
    cli, tmp_path, values, top, output, words
):
    table = {"rows": [{"model": "gone.py:net", "values": values}], **top}
    (file := tmp_path / "table.yaml").write_text(json.dumps(table))
    assert cli("table", file, "-o", tmp_path / output).is_refusal(*words)
    assert not (tmp_path / output).exists()


def test_a_notebook_shows_it_under_the_table():
    html = d2flops.table({"rows": [quoted("A", 40, 1)]})._repr_html_()
    assert "Best trade-off" in html.partition("</table>")[2]


def test_only_a_table_has_a_figure(cli, tmp_path):
    path = tmp_path / "figure.pdf"
    for words in (["gone.py:net"], [TINY, "--sweep=width=1,2"], [SAVED]):
        assert cli("analyze", *words, "-o", path).is_refusal("column of accuracy")
    assert cli("fit", TINY, "--gpu=t4", "-o", path).is_refusal("no format")
    assert cli("table", "gone.yaml", "--format=pdf").is_refusal("-o figure.pdf")
    with pytest.raises(d2flops.Error, match="column of accuracy"):
        d2flops.compare([SAVED, SAVED]).save(path)
    assert not path.exists()


def test_the_rows_that_it_leaves_out_are_named(cli, tmp_path):
    rows = [quoted("A", 40, 1), {"label": "No cost", "values": {"AP": 41}}]
    (file := tmp_path / "table.yaml").write_text(json.dumps({"rows": rows}))
    done = cli("table", file, "-o", tmp_path / "figure.pdf")
    assert done.status == 0 and "leaves out No cost†, for want of a number under MACs" in done.err
    with pytest.warns(UserWarning, match="leaves out No cost†"):
        d2flops.table(file).save(tmp_path / "figure.svg")
    assert b"/Type3" not in (tmp_path / "figure.pdf").read_bytes()
