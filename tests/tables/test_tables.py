"""`d2flops table`: the figures of its rows, and the forms in which it gives them."""

import csv
import io
import json
import shutil

import pytest
from helpers import CONFIGS, SIZES, SUPPORT, TESTS, tiny_macs, write_coco

import d2flops

MEAN_PIXELS = sum(height * width for height, width in SIZES) / len(SIZES)
PAPER = """
caption: Ablation
latex_label: tab:ablation_1
data: data/instances.json
columns: [AP, parameters, macs, head, head.parameters]
rows:
  - {label: Baseline, model: "models.py:tiny", values: {AP: 37.90}}
  - {label: "Wide, α=2", model: "models.py:tiny", set: {width: 8}, values: {AP: 40}}
  - {label: Small, model: "models.py:tiny", shape: 4x6, num_inputs: 1}
  - {label: Two stages, model: "models.py:two_stage", values: {AP: "-"}}
  - {label: Spectral, model: "models.py:with_uncounted"}
  - {label: Before, model: schema_1.json, values: {AP: 30.1}}
"""


def write_table(folder, text):
    write_coco(folder / "data")
    shutil.copy(SUPPORT / "user_models.py", folder / "models.py")
    shutil.copy(TESTS / "reports" / "schema_1.json", folder)
    (folder / "table.yaml").write_text(text, "utf-8")
    return folder / "table.yaml"


def means(result):
    return [report["macs"]["mean"] for report in result["reports"]]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The table as JSON, made from another folder than its own."""
    from d2flops.cli.main import main

    table = write_table(tmp_path_factory.mktemp("paper"), PAPER)
    assert main(["table", str(table), "-o", str(table.with_name("table.json"))]) == 0
    return table.with_name("table.json")


def test_each_row_has_its_own_model_and_settings(saved):
    per_pixel = [116, 2 * 116, 116 * 24 / MEAN_PIXELS, 48, 20]
    expected = [macs * MEAN_PIXELS for macs in per_pixel] + [3_842_976_000]
    assert means(json.loads(saved.read_text())) == pytest.approx(expected, rel=1e-12)


def test_a_row_is_the_report_of_its_model_alone(saved, monkeypatch):
    monkeypatch.chdir(saved.parent)
    model = d2flops.Model("models.py:tiny", label="Wide, α=2", overrides={"width": 8})
    alone = d2flops.count(model, "data/instances.json").to_dict()
    assert json.loads(saved.read_text())["reports"][1] == alone


def test_a_report_of_schema_1_stays_whole(saved):
    old = json.loads((TESTS / "reports" / "schema_1.json").read_text())
    row = json.loads(saved.read_text())["reports"][-1]
    old["method"] |= {"model": "Before", "source": old["method"]["model"]}
    assert {key: row[key] for key in old} == old


def test_the_csv_has_exact_figures_and_the_users_spelling(cli, saved):
    rows = list(csv.DictReader(io.StringIO(cli("analyze", saved, "--format=csv").out)))
    assert list(rows[0])[:6] == ["label", "AP", "parameters", "macs", "head", "head.parameters"]
    assert [row["AP"] for row in rows[:3]] == ["37.90", "40", ""]
    assert (rows[2]["macs"], rows[3]["head.parameters"]) == (str(tiny_macs(4, 6)), "44")
    assert [row["label"] for row in rows if row["method.lower_bound"] == "True"] == ["Spectral"]
    assert rows[1]["method.overrides"] == "width=8"


def test_the_latex_is_one_table_whose_caption_and_note_state_the_method(cli, saved):
    latex = cli("analyze", saved, "--format=latex").out
    assert latex.count(r"\begin{tabular}") == 1 and r"\label{tab:ablation_1}" in latex
    assert r"Wide, $\alpha$=2 & 40 &" in latex and r"Baseline & 37.90 &" in latex
    (caption,) = (line for line in latex.splitlines() if line.startswith(r"\caption{Ablation."))
    for statement in [
        "inference at batch size 1, averaged over 5 images from instances.json",
        "at capacity",
        r"at sizes such as 20$\times$30",
    ]:
        assert statement in caption
    assert caption.count(". ") == 1 and caption.endswith("except as noted below.}")
    (note,) = (line for line in latex.splitlines() if r"\footnotesize" in line)
    for statement in [
        r"at 4$\times$6",
        "measured on real runs with random weights",
        "MACs are the multiply-accumulates",
        r"Spectral: $\geq$ is a lower bound, without aten::\_fft\_c2c",
    ]:
        assert statement in note


@pytest.mark.parametrize(
    ("format", "row"),
    [("text", "\nBaseline "), ("markdown", "| Baseline | 37.90 |"), ("html", "<td>Baseline</td>")],
)
def test_the_other_formats(cli, saved, format, row):
    done = cli("analyze", saved, "--format", format)
    assert row in done.out and "Counted differently: not the same mode" in done.err


def test_the_json_reads_back_unchanged(cli, saved):
    assert cli("analyze", saved, "--format=json").json == json.loads(saved.read_text())


def test_a_small_figure_beside_a_large_one_is_not_rounded_to_zero(cli, saved):
    lines = cli("analyze", saved).out.splitlines()
    line = next(line for line in lines if line.startswith("Small  "))
    assert "0.0000028" in line.split()  # 2,784 MACs, in a column of G


def test_no_rows_code_reaches_another_row(cli, tmp_path):
    (tmp_path / "rules.py").write_text(
        "import d2flops\nd2flops.register_rule('aten::_fft_c2c', lambda call: 1000)\n"
    )
    rows = """
    shape: 2x2
    model: "models.py:with_uncounted"
    rows: [{label: Priced, setup: rules.py}, {label: Plain}]
    """
    result = cli("table", write_table(tmp_path, rows), "--format=json").json
    assert means(result) == [4 * 20 + 1000, 4 * 20]
    assert [bool(report["uncounted"]) for report in result["reports"]] == [False, True]


def test_flags_take_the_place_of_the_top_but_not_of_a_row(cli, tmp_path):
    rows = """
    model: "models.py:tiny"
    shape: 2x2
    set: {width: 8}
    columns: [macs, latency]
    rows: [{label: A}, {label: B, shape: 3x3, set: {width: 4}}]
    """
    result = cli("table", write_table(tmp_path, rows), "--shape=5x5", "--memory", "--format=json")
    assert means(result.json) == [2 * tiny_macs(5, 5), tiny_macs(3, 3)]
    assert result.json["table"]["columns"] == ["macs", "latency", "memory"]
    for report in result.json["reports"]:
        assert report["latency"]["median_ms"] > 0 and report["memory"]["peak"]["max"] > 0


def test_a_flag_is_refused_where_every_row_is_a_saved_report(cli, tmp_path):
    path = write_table(tmp_path, "rows: [{model: schema_1.json}]")
    assert cli("table", path, "--training").is_refusal("cannot change a saved report")


def test_the_caption_gives_the_size_that_a_mapper_really_made(cli, tmp_path):
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours" / "sizes.py").write_text("SIDE = 50\n")
    (tmp_path / "ours" / "__init__.py").write_text(
        "import torch\nfrom .sizes import SIDE\ndef fixed(_): return torch.zeros(3, SIDE, SIDE)\n"
    )
    rows = 'rows: [{model: "models.py:tiny", shape: 40x40, mapper: "ours/__init__.py:fixed"}]'
    done = cli("table", write_table(tmp_path, rows))
    assert "at 50×50" in done.out and "was given 40x40, but made that 50x50" in done.err


def test_the_note_qualifies_times_that_should_not_be_quoted(cli, tmp_path):
    report = d2flops.count(f"{SUPPORT / 'user_models.py'}:filtering", shape=(4, 4), latency=True)
    unsteady = report.to_dict()
    unsteady["latency"]["spread"] = 0.5
    (tmp_path / "timed.json").write_text(json.dumps(unsteady))
    path = write_table(tmp_path, "columns: [fps]\nrows: [{label: Ours, model: timed.json}]")
    note = cli("table", path).out.splitlines()[6]
    assert "Ours: timed with random weights or made-up images" in note
    assert "Ours: the times were unsteady" in note


@pytest.mark.detectron2
def test_a_setup_for_all_rows_leaves_a_zoo_baseline_as_it_is(cli, tmp_path):
    (tmp_path / "narrow.py").write_text("def add_config(cfg): cfg.MODEL.FPN.OUT_CHANNELS = 64\n")
    rows = """
    model: COCO-Detection/faster_rcnn_R_50_FPN_1x
    shape: 320x480
    setup: narrow:add_config
    rows: [{label: Baseline}, {label: Narrow, setup: "narrow:add_config"}]
    """
    baseline, narrow = means(cli("table", write_table(tmp_path, rows), "--format=json").json)
    assert baseline == 42_400_975_360 > narrow


def test_ctrl_c_keeps_the_finished_rows(cli, tmp_path):
    rows = """
    shape: 7x7
    rows:
      - {model: "models.py:tiny"}
      - {model: "models.py:interrupted", set: {height: 7}}
      - {model: "models.py:two_stage"}
    """
    done = cli("table", write_table(tmp_path, rows), "--format=json")
    assert done.status == 130 and "2 more of its rows" in done.err
    assert means(json.loads(done.out)) == [tiny_macs(7, 7)]


def test_a_row_that_dies_is_named(cli, tmp_path):
    rows = 'rows: [{label: Greedy, model: "models.py:dying", set: {height: 7}, shape: 7x7}]'
    assert cli("table", write_table(tmp_path, rows)).is_refusal("row 1 (Greedy)", "has died")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ('rows: [FIRST, {label: Ours, model: "models.py:tinny"}]', ["row 2 (Ours)", "tinny"]),
        ('rows: [FIRST, {model: "models.py:tiny", data: no.json}]', ["row 2", "no.json"]),
        ("columns: [macz]\nrows: [FIRST]", ["'macz'", "macs"]),
    ],
)
def test_what_only_building_shows_is_found_before_any_count(cli, tmp_path, mistake, words):
    first = '{model: "models.py:signing", set: {log: runs.txt, seconds: 0}, shape: 2x2}'
    assert cli("table", write_table(tmp_path, mistake.replace("FIRST", first))).is_refusal(*words)
    assert not (tmp_path / "runs.txt").exists()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", ["no `rows`"]),
        ("MODEL: {DEVICE: cpu}", ["no `rows`"]),
        ('{"schema": 1}', ["d2flops analyze"]),
        ("caption: Results: ours", ["line 1", "quote"]),
        ("latex_label: a}b\nrows: [{model: a}]", ["`latex_label`"]),
        ("rows: []", ["`rows` takes a list"]),
        ("rows: [a.yaml]", ["row 1", "A row is a mapping"]),
        ("rows: [{model: a}, {label: Ours}]", ["row 2 (Ours)", "no `model`"]),
        ("rows: [{model: a, lable: b}]", ["row 1", "'lable'", "label"]),
        ("rows: [{model: a, overrides: {b: 1}}]", ["row 1", "Use `set`"]),
        ("rows: [{model: a, AP: 3}]", ["row 1", "under `values`"]),
        ("rows: [{model: a, label: Ours, small}]", ["row 1", "comma in quotes"]),
        ("rows: [{model: a, values: {AP: 37,9}}]", ["row 1", "a point in a number"]),
        ("rows: [{model: a, set: {A.B=1}}]", ["row 1", "space after the colon"]),
        ("rows: [{model: a, values: {macs: 1}}]", ["row 1", "another name"]),
        ("columns: [AP]\nrows: [{model: a, values: {ap: 1}}]", ["row 1", "'ap'", "'AP'"]),
        ("rows: [{model: a, shape: large}]", ["row 1", "`shape`"]),
        ("rows: [{model: a, shape: 0x64}]", ["row 1", "'0x64'", "HEIGHTxWIDTH"]),
        ("rows: [{model: a, mode: fast}]", ["row 1", "mode 'fast'"]),
        ("num_inputs: -1\nrows: [{model: a}]", ["`num_inputs"]),
        ("rows:\n- model: a\n  model: b", ["model is repeated", "line 3"]),
        ("rows: [{model: schema_1.json, shape: 2x2}]", ["row 1", "cannot change a saved report"]),
        ("rows: [{model: a}, {model: gone.json}]", ["row 2", "gone.json"]),
        (f"rows: [{'{model: a}, ' * 101}]", ["101 rows", "limit is 100"]),
    ],
    ids=lambda value: value[:50] if isinstance(value, str) else "",
)
def test_a_mistake_in_the_file_is_named(cli, tmp_path, text, words):
    assert cli("table", write_table(tmp_path, text)).is_refusal("table.yaml", *words)


def test_a_file_from_windows_reads_as_the_clean_one(cli, tmp_path):
    text = "rows:\n  - {label: Größe, model: schema_1.json, values: {AP: 1.50}}\n"
    path = write_table(tmp_path, text)
    clean = cli("table", path).out
    path.write_text(text, "utf-8-sig", newline="\r\n")
    assert cli("table", path).out == clean and "Größe  1.50" in clean


def test_the_output_replaces_no_rows_report(cli, tmp_path):
    path, report = write_table(tmp_path, "rows: [{model: schema_1.json}]"), "schema_1.json"
    assert cli("table", path, "-o", tmp_path / report).is_refusal(report)
    assert (tmp_path / report).read_bytes() == (TESTS / "reports" / report).read_bytes()


@pytest.mark.detectron2
def test_the_detr_papers_table_on_one_size(cli):
    """R101 has 17 more bottleneck blocks, at a stride of 16."""
    flags = ("--data=d2flops_synthetic", "-n1", "--shape=320x480", "--format=json")
    r50, r101 = means(cli("table", CONFIGS / "table_detr_paper.yaml", *flags).json)
    assert r50 == 42_400_975_360
    assert r101 - r50 == 17 * (2 * 1024 * 256 + 256 * 256 * 9) * 20 * 30
