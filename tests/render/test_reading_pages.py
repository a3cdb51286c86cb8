"""Reading and using each kind of page, on a desktop and a phone, in Chromium and Firefox."""

import re
from contextlib import ExitStack
from itertools import pairwise

import pytest
import torch
from browsers import launched, offline_page
from helpers import SUPPORT, TINY, write_coco
from torch import nn

import d2flops

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow

DESKTOP, PHONE = 1280, 390
HOSTILE = "<img src=x onerror=alert(1)> $a_b$"


class Neglected(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(2, 2).requires_grad_(False)
        self.head = nn.ModuleDict({"box": nn.Linear(2, 2), "<i>": nn.Linear(2, 2)})

    def forward(self, inputs):
        return self.head.box(self.stem(inputs)).sum()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    model, data = f"{SUPPORT / 'user_models.py'}:two_stage", write_coco(folder)
    report = d2flops.count(model, data, memory=True, latency=True, gpu="t4")
    rows = [
        {"label": "Ours", "model": report, "values": {"AP": 41}},
        {"label": HOSTILE, "values": {"AP": 40, "macs": "90 k"}},
        {"label": "Again", "model": report},
    ]
    columns = "AP parameters macs flops fvcore activations backbone head memory latency".split()
    results = {
        "report": report,
        "comparison": d2flops.compare([report, report]),
        "table": d2flops.table({"rows": rows, "columns": columns}),
        "fit": d2flops.fit(TINY, shape=(8, 8), gpu="t4", batch_size=2),
        "unused": d2flops.diagnose_parameters(Neglected(), [torch.ones(1, 2)]),
    }
    for name, result in results.items():
        result.save(folder / f"{name}.html")
    return folder


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    with launched(request.param) as browser:
        yield browser


@pytest.fixture(scope="module")
def loaded(browser, folder):
    """Gives a page that is loaded only once, as plotly takes seconds. Tests undo their changes."""
    pages = {}
    with ExitStack() as stack:

        def load(name):
            if name not in pages:
                pages[name] = stack.enter_context(offline_page(browser))
                pages[name].goto((folder / f"{name}.html").as_uri())
            pages[name].bring_to_front()
            return pages[name]

        yield load


@pytest.fixture(params=[DESKTOP, PHONE])
def show(request, loaded):
    def at_this_width(name):
        page = loaded(name)
        page.set_viewport_size({"width": request.param, "height": 844})
        page.wait_for_function(f"document.documentElement.scrollWidth <= {request.param}")
        return page

    return at_this_width


def section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title))


def names(section):
    return section.locator("tbody tr:visible td:first-child").all_inner_texts()


def click(section, heading):
    section.locator("th").get_by_text(heading, exact=True).click()


@pytest.mark.parametrize("name", ["report", "comparison", "table", "fit"])
def test_each_figure_is_under_its_heading(show, name):
    tables = show(name).evaluate(
        """[...document.querySelectorAll("table")].map(table => [...table.rows].map(row =>
            [...row.querySelectorAll(":scope > :not(.words, :first-child)")].map(cell => {
                const box = cell.getBoundingClientRect();
                return [box.left, box.right, cell.scrollWidth - cell.clientWidth].map(Math.round);
            })))"""
    )
    assert max(len(headings) for headings, *_ in tables) > 5
    for headings, *rows in tables:
        assert all(one[1] <= after[0] + 1 for one, after in pairwise(headings))
        assert all(row == headings for row in rows)
        assert not any(hidden for _, _, hidden in headings)


def test_the_last_of_many_columns_can_be_seen_beside_its_rows_name(show):
    row = show("table").locator(".tables tbody tr").first
    row.locator("td").last.scroll_into_view_if_needed()
    for cell in (row.locator("td").first, row.locator("td").last):
        box = cell.bounding_box()
        assert 0 <= box["x"] and box["x"] + box["width"] <= row.page.viewport_size["width"]


@pytest.mark.parametrize(
    ("name", "start"), [("fit", "A batch of 2 fits"), ("unused", "DDP will fail on 2 parameters")]
)
def test_the_verdict_comes_first_and_stands_out(show, name, start):
    verdict = show(name).locator("h1 + *")
    assert verdict.inner_text().startswith(start)
    size, weight, background = verdict.evaluate(
        "e => (s => [parseInt(s.fontSize), +s.fontWeight, s.backgroundColor])(getComputedStyle(e))"
    )
    assert size >= 18 and weight >= 600 and background != "rgba(0, 0, 0, 0)"


def test_fit_explains_its_terms(show):
    page = show("fit")
    rows = {name.strip() for name in names(section(page, "Memory"))} - {"weights", "gradients"}
    assert "reserve" in rows and rows <= set(page.locator("dt").all_inner_texts())


def test_the_tree_of_unused_opens_down_to_each_reason(show):
    page = show("unused")
    lines = [" ".join(text.split()) for text in page.locator("summary:visible").all_inner_texts()]
    assert lines == [
        "stem frozen requires_grad is False",
        "head 2 not_called of 4",
        "box trains",
        "<i> not_called it was never called",
    ]
    target = page.locator("summary", has_text="<i>").locator("a").get_attribute("href")
    assert "Call it, delete it" in page.locator(target).inner_text()


@pytest.mark.parametrize(
    ("name", "title", "heading"),
    [
        ("report", "Cost of a sample", "MACs"),
        ("comparison", "Mean cost of a sample", "Model"),
        ("fit", "Memory", "Size"),
    ],
)
def test_summary_rows_keep_their_place(show, name, title, heading):
    summary = section(show(name), title)
    before = names(summary)
    for _ in range(2):
        click(summary, heading)
        assert names(summary) == before and len(before) > 3


def test_a_table_sorts_with_its_gaps_last_and_goes_back_to_its_order(show):
    table, orders = show("table").locator(".tables section"), []
    for _ in range(3):
        click(table, "AP")
        orders.append([name[:4] for name in names(table)])
    assert orders == [["Ours", "<img", "Agai"], ["<img", "Ours", "Agai"], ["Ours", "<img", "Agai"]]


@pytest.mark.parametrize("title", ["Memory and time by module", "Time on the GPU by module"])
def test_every_table_of_modules_has_a_search(show, title):
    table = section(show("report"), title)
    every = names(table)
    table.get_by_role("searchbox").fill("BACKBONE")
    assert [] != names(table) == [name for name in every if "backbone" in name] != every
    table.get_by_role("searchbox").fill("")
    assert names(table) == every


def test_the_page_says_why_the_modules_times_are_not_the_median(show):
    page = show("report")
    table = section(page, "Memory and time by module")
    said = re.search(
        r"add up to (\S+) ms, while the median is (\S+ ms)\. .*separate runs", table.inner_text()
    )
    assert said[2] in section(page, "Latency").inner_text()
    rows = table.locator("tbody tr").evaluate_all(
        "rows => rows.map(row => [row.cells[0].textContent, +row.cells[2].dataset.value])"
    )
    outermost = sum(ms for name, ms in rows if "." not in name)
    assert float(said[1]) == pytest.approx(outermost, rel=0.01, abs=0.001)


def test_activations_are_elements_and_each_lower_figure_is_explained(show):
    page = show("report")
    cells = page.evaluate(
        """[...document.querySelectorAll("th")].filter(th => th.textContent === "Activations")
            .map(th => th.closest("table").tBodies[0].rows[0].cells[th.cellIndex].textContent)"""
    )
    assert cells and not any(cell.endswith("B") for cell in cells)
    assert {"activations", "activation memory"} <= set(page.locator("dt").all_inner_texts())
    text = page.inner_text("body")
    assert "over all the samples, the mean peak is" in text and "Before that filter" in text


def test_what_a_list_leaves_out_opens(show):
    sizes = show("report").locator("dd", has_text="and 1 more")
    assert len(re.findall(r"\d+x\d+", sizes.inner_text())) == 3
    sizes.get_by_text("and 1 more").click()
    assert set(re.findall(r"\d+x\d+", sizes.inner_text())) == {"20x30", "32x24", "16x16", "40x10"}
    sizes.get_by_text("and 1 more").click()


@pytest.mark.parametrize("name", ["comparison", "table"])
def test_a_warning_for_every_row_says_so(show, name):
    warnings = show(name).locator("body > div.warning, #warnings > div").all_inner_texts()
    assert warnings and all(text.startswith("All rows") for text in warnings)


def test_the_figure_is_on_the_page_with_its_labels_as_text(show):
    figure = show("table").locator("figure", has_text="AP against MACs (k)")
    labels = " ".join(figure.locator("svg text").all_text_contents())
    assert "Ours" in labels and HOSTILE in labels
    assert "leaves out Again" in figure.inner_text()
    assert figure.locator("svg").bounding_box()["width"] > 0.85 * PHONE


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_after_back_the_table_is_as_its_controls_say(browser, folder, width):
    with offline_page(browser, viewport={"width": width, "height": 844}) as page:
        page.goto((folder / "report.html").as_uri())
        table = section(page, "All modules")
        every = names(table)
        table.get_by_role("checkbox").check()
        table.get_by_role("searchbox").fill("head")
        click(table, "MACs")
        before = names(table)
        page.evaluate("addEventListener('unload', () => {})")  # the browser must load it afresh
        page.goto((folder / "fit.html").as_uri())
        page.go_back()
        expect(table.get_by_role("searchbox")).to_have_value("head")
        assert table.get_by_role("checkbox").is_checked()
        assert table.locator("[aria-sort=ascending]").inner_text() == "MACs"
        assert names(table) == before != every and len(before) > 1


@pytest.mark.parametrize("browser", ["chromium"], indirect=True)  # only it can be sent touches
def test_a_swipe_over_any_chart_scrolls_the_page(browser, folder):
    phone = {"viewport": {"width": PHONE, "height": 844}, "has_touch": True, "is_mobile": True}
    with offline_page(browser, **phone) as page:
        page.goto((folder / "report.html").as_uri())
        send, charts = page.context.new_cdp_session(page).send, page.locator(".chart").all()
        assert len(charts) == 3
        for chart in charts:
            chart.evaluate("chart => chart.scrollIntoView({block: 'center'})")
            box, top, drawn = chart.bounding_box(), page.evaluate("scrollY"), chart.text_content()
            x, y = box["x"] + 0.75 * box["width"], box["y"] + 0.6 * box["height"]
            for step, kind in enumerate(["touchStart", *["touchMove"] * 8]):
                finger = {"x": x - step, "y": y - 15 * step}
                send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [finger]})
            page.wait_for_function(f"scrollY > {top + 80}")
            page.wait_for_timeout(300)  # a finger that rests before it lifts starts no fling
            send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
            assert chart.text_content() == drawn
