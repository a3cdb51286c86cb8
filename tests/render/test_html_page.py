"""The charts and breakdowns of a cost report's page, on screen and printed, in Chromium."""

import re

import pytest
from browsers import launched, offline_page
from helpers import SUPPORT, TESTS, TINY, text_of_pdf, write_coco

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.slow

MODELS = SUPPORT / "user_models.py"
RESNET = ("analyze", "torchvision:resnet50", "--shape=64x64")
# The stem has 4 modules, each of 16 blocks 8, each of 4 stages 4, and 2 come after them.
RESNET_MODULES = 4 + 16 * 8 + 4 * 4 + 2
ROWS = ".modules tbody tr:visible"


@pytest.fixture(scope="module")
def browser():
    with launched("chromium") as browser:
        yield browser


@pytest.fixture
def show(browser, cli, tmp_path):
    """Opens a command's page."""

    def open_page(*words, width=1280):
        assert cli(*words, "-o", tmp_path / "page.html").status == 0
        page.set_viewport_size({"width": width, "height": 844})
        page.goto((tmp_path / "page.html").as_uri())
        return page

    with offline_page(browser) as page:
        yield open_page


def traces(page, title):
    chart = page.locator("figure", has=page.get_by_role("heading", name=title)).locator(".chart")
    return chart.evaluate("chart => chart.data")


def names(page):
    return page.locator(f"{ROWS} td:first-child").all_inner_texts()


def test_the_tree_zooms_and_the_table_sorts_whatever_the_names(show, tmp_path):
    page = show("analyze", f"{MODELS}:hostile_names", "--data", write_coco(tmp_path))
    playwright.expect(page.locator(".slice")).to_have_count(4)
    assert sum(traces(page, "Cost over the samples")[0]["y"]) == 5
    page.locator(".slice", has_text="=1+1").click(force=True)
    playwright.expect(page.locator(".slice")).to_have_count(1)
    page.locator(".modules").get_by_text("MACs", exact=True).click()
    assert [name[:4] for name in names(page)] == ["</sc", "a_b|", "=1+1"]


def test_a_printed_page_has_every_row(show, tmp_path):
    page = show(*RESNET)
    on_screen = names(page)
    page.pdf(path=tmp_path / "page.pdf", format="A4")
    text = text_of_pdf(tmp_path / "page.pdf").partition("All modules")[2]
    printed = re.findall(r"(?m)^(\S+) [\d.]+ (?:[kM] )?[\d.]+%", text)
    assert printed == on_screen and len(printed) == RESNET_MODULES


def test_a_printed_chart_is_whole(show, tmp_path):
    """The label of a sweep's last value is at the chart's right edge."""
    page = show("analyze", TINY, "--sweep=shape=2x2,30x30,77x99", width=1600)
    page.emulate_media(media="print")
    page.pdf(path=tmp_path / "page.pdf", format="A5")
    chart = text_of_pdf(tmp_path / "page.pdf").partition("MACs against shape")[2]
    assert "77x99" in chart.partition("shape=2x2")[0]


@pytest.mark.parametrize(
    "words",
    [
        (*RESNET, "--memory"),
        ("compare", TESTS / "reports" / "schema_1.json", TINY, "--shape=8x8"),
        ("analyze", TINY, "--sweep=shape=2x2,3x3"),
    ],
    ids=["report", "comparison", "sweep"],
)
def test_on_a_phone_each_name_is_seen_with_its_figures(show, words):
    page = show(*words, width=390)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    cells = page.locator("td").evaluate_all(
        "cells => cells.map(c => [c.getBoundingClientRect(), c.scrollWidth - c.clientWidth])"
    )
    assert cells and all(box["left"] >= 0 and box["right"] <= 390 for box, _ in cells)
    assert not any(hidden > 0 for _, hidden in cells)


def test_searching_and_layers_alone(show):
    page = show(*RESNET)
    page.get_by_role("searchbox").fill("LAYER4.2.conv")
    assert names(page) == [f"layer4.2.conv{number}" for number in (1, 2, 3)]
    page.get_by_role("searchbox").fill("")
    page.get_by_role("checkbox").check()
    # 7 x 7 x 3 x 64 MACs at 32 x 32 positions. No 3 x 3 convolution has more than 9,437,184.
    first = page.locator(ROWS).first.locator("td").all_inner_texts()
    assert (first[0], first[1], first[-1]) == ("conv1", "9.63 M", "1x64x32x32")
    assert "layer1" not in names(page) and "layer1.0.conv1" in names(page)
    page.get_by_role("checkbox").uncheck()
    assert len(names(page)) == RESNET_MODULES


def test_each_model_has_its_own_histogram_and_one_colour(show, tmp_path):
    page = show("compare", TINY, f"{MODELS}:two_stage", "--data", write_coco(tmp_path))
    histograms = traces(page, "Cost over the samples")
    assert [(bars["yaxis"], sum(bars["y"])) for bars in histograms] == [("y", 5), ("y2", 5)]
    colours = [bars["marker"]["color"] for bars in histograms]
    trees = page.locator("article .chart").evaluate_all(
        "charts => charts.map(chart => chart.layout.treemapcolorway)"
    )
    assert trees == [[colour] for colour in colours] and len(set(colours)) == 2


def test_one_sample_draws_no_range(show):
    page = show("compare", TINY, f"{MODELS}:two_stage", "--shape=4x4")
    assert page.get_by_text("Cost over the samples").count() == 0


def test_a_sweep_is_plotted_against_its_key(show):
    page = show("analyze", TINY, "--shape=10x10", "--sweep=width=16,4,8")
    (points,) = traces(page, "MACs against width")
    assert (points["x"], points["y"]) == ([4, 8, 16], [11.6, 23.2, 46.4])


def test_the_operators_and_the_terms(show):
    page = show("analyze", TESTS / "reports" / "schema_1.json")
    assert page.get_by_role("cell", name="conv", exact=True).count() == 1
    assert {"capacity", "fvcore", "(own)", "backbone"} <= {*page.locator("dt").all_inner_texts()}
