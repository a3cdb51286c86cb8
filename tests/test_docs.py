"""The README's examples run as typed, and the docs' links lead somewhere."""

import re
import shlex

import pytest
from helpers import TESTS, write_coco

import d2flops

ROOT = TESTS.parent
if not (ROOT / "README.md").exists():
    pytest.skip("these need the checkout", allow_module_level=True)
README = (ROOT / "README.md").read_text("utf-8")
PAGES = [ROOT / "README.md", ROOT / "benchmarks" / "RESULTS.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", README)


PAPER = next(block for block in blocks("sh") if "figure.pdf" in block).strip()
COMMANDS = [
    line
    for block in blocks("sh")
    for line in block.splitlines()
    if not re.match("make|export", line) and line != PAPER
]


@pytest.fixture
def run(cli, tool, tmp_path, monkeypatch):
    """Runs a line in a folder that has a clone's configs."""
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    monkeypatch.chdir(tmp_path)

    def run_line(line):
        program, *words = shlex.split(line, comments=True)
        if program == "d2flops":
            return cli(*words)
        assert (program, words[0]) == ("python", "tools/analyze_model.py")
        return tool(*words[1:])

    return run_line


@pytest.mark.detectron2
@pytest.mark.parametrize("line", COMMANDS)
def test_a_command(run, tmp_path, line):
    if "instances_val2017.json" in line:
        assert "annotations_trainval2017.zip" in README
        write_coco(tmp_path, [(480, 640)], with_files=False).rename("instances_val2017.json")
    done = run(line)
    assert done.status == int("exits with 1" in line), done.err


@pytest.mark.detectron2
@pytest.mark.parametrize("block", blocks("console"), ids=lambda block: block[:40])
def test_a_shown_output(run, block):
    line, _, shown = block.removeprefix("$ ").partition("\n")
    printed = run(line).out
    assert all(excerpt in printed for excerpt in shown.split("...\n"))


@pytest.mark.detectron2
def test_the_table_and_figure_are_the_same_by_the_command_and_from_python(run, tmp_path):
    def take_files():
        files = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
        for path in files:
            path.unlink()
        return files

    assert run(PAPER).status == 0
    by_command = take_files()
    exec(next(block for block in blocks("python") if "figure.pdf" in block), names := {})
    names["table"].save("table.json")
    assert take_files() == by_command and len(by_command) == 3
    # Twice the proposals cost the box head's MACs once more.
    usual, doubled = names["table"].reports[-2:]
    box_head = sum(
        usual.total("macs", f"roi_heads.box_{name}").mean for name in ("head", "predictor")
    )
    assert doubled.macs.mean - usual.macs.mean == pytest.approx(box_head)
    alone = d2flops.count("configs/mask_rcnn_small.yaml", "d2flops_synthetic", num_inputs=10)
    assert usual.macs == alone.macs


@pytest.mark.detectron2
def test_the_python_examples_print_what_their_comments_say(capsys):
    source = "".join(block for block in blocks("python") if "print" in block)
    exec(source, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"(?m)^print.*  # (.*)$", source)


def anchors(page):
    """The fragments by which a link can name the page's headings."""
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))  # a comment is no heading
    headings = re.findall(r"(?m)^#+ (.*)$", prose)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", page.read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link
