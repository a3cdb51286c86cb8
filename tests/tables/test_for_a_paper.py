"""What makes a table ready to paste: quoted rows, headings, and no path of this machine."""

import csv
import io
import json
import re
import shutil

import pytest
import torch
from helpers import CONFIGS, SUPPORT, TESTS, TINY, write_coco
from hypothesis import given
from hypothesis import strategies as st
from user_models import tiny

import d2flops
from d2flops.render.paths import distinct_names, without_folders

# It has 3,842,976,000 MACs and 11,486,626 parameters.
SAVED = str(TESTS / "reports" / "schema_1.json")
OURS = {"label": "Ours", "model": SAVED, "values": {"AP": 40}}
DETR = {"label": "DETR", "values": {"AP": "42.0", "macs": "86 G", "parameters": "41.30M"}}


def cells(*rows, **top):
    """The headings and then each row, as a notebook shows them."""
    html = d2flops.table({"rows": rows, **top})._repr_html_()
    return [re.findall(r"<t[hd][^>]*>(.*?)</t[hd]>", row) for row in html.split("<tr")[1:]]


def test_a_quoted_row_keeps_its_place_its_digits_and_a_mark():
    assert cells(DETR, OURS, {"label": "Last", "values": {"MACs": 0.5e9}}) == [
        ["Model", "AP", "Parameters (M)", "MACs (G)"],
        ["DETR†", "42.0", "41.30", "86"],
        ["Ours", "40", "11.49", "3.84"],
        ["Last†", "–", "–", "0.5"],
    ]


def test_the_mark_is_not_one_that_the_user_has_a_meaning_for():
    table = d2flops.table({"rows": [DETR, OURS | {"label": "Ours†"}]})
    assert "DETR‡" in str(table) and "‡ Quoted as published" in str(table)


def test_quoted_rows_are_in_no_difference_and_are_saved(cli, tmp_path):
    table = d2flops.table({"rows": [DETR, OURS, DETR, OURS | {"label": "Again"}]})
    table.save(path := tmp_path / "table.json")
    saved = json.loads(path.read_text())
    assert [(one["model"], one["baseline"]) for one in saved["differences"]] == [("Again", "Ours")]
    assert len(table.reports) == 2
    assert [row["after_reports"] for row in saved["table"]["quoted"]] == [0, 1]
    assert cli("analyze", path, "--format=json").json == saved
    assert cli("analyze", path).out == str(table)
    rows = list(csv.DictReader(io.StringIO(cli("analyze", path, "--format=csv").out)))
    assert [(row["label"], row["macs"], row["method.quoted"]) for row in rows[:2]] == [
        ("DETR", "86000000000", "True"),
        ("Ours", "3842976000", "False"),
    ]
    saved["table"]["quoted"][0]["values"]["macs"] = "many"
    path.write_text(json.dumps(saved))
    assert cli("analyze", path).is_refusal("damaged", "many")


def test_a_table_with_only_the_released_keys_opens(tmp_path):
    table = d2flops.table({"rows": [OURS]})
    saved = table.to_dict()
    released = "columns values caption swept_key swept_values missing_rows latex_label".split()
    saved["table"] = {key: saved["table"][key] for key in released}
    (path := tmp_path / "old.json").write_text(json.dumps(saved))
    assert d2flops.compare([path])._repr_html_() == table._repr_html_()


def test_a_table_of_quoted_rows_alone(cli, tmp_path):
    d2flops.table({"rows": [DETR]}).save(path := tmp_path / "table.json")
    for format in ("text", "markdown", "latex", "csv", "html", "json"):
        assert "DETR" in cli("analyze", path, "--format", format).out
    assert "Counted with" not in cli("analyze", path).out
    assert cli("compare", path, SAVED).is_refusal("quoted rows alone")


def test_quoted_rows_follow_the_reports_of_a_saved_comparison(tmp_path):
    d2flops.compare([SAVED, SAVED]).save(both := tmp_path / "both.json")
    assert [row[0] for row in cells({"model": both}, DETR, OURS)[3:]] == ["DETR†", "Ours"]


def test_under_a_model_at_the_top_only_a_row_with_a_cost_is_quoted():
    inheriting = {"label": "Ours", "values": {"backbone": "R18"}}
    names = [row[0] for row in cells(inheriting, DETR, model=SAVED)[1:]]
    assert names == ["Ours", "DETR†"]


@pytest.mark.parametrize(
    ("column", "typed", "value"),
    [
        ("macs", "1.2 T", 1.2e12),
        ("macs", "86e9", 86e9),
        ("parameters", "2.2B", 2.2e9),
        ("parameters", 41_302_368, 41_302_368),
        ("head", "12\u00a0g", 12e9),
        ("neck.parameters", "500k", 5e5),
        ("memory", "3.5 GB", 3.5e9),
        ("memory", "512 MiB", 2**29),
        ("latency", "0.25 s", 250),
        ("latency", 12.5, 12.5),
        ("fps", 28, 28),
        ("flops", "60 GFLOPs", 60e9),
        ("macs", "300 MAdds", 3e8),
        ("macs", "0.72GMACs", 7.2e8),
        ("parameters", "41 million", 41e6),
    ],
)
def test_units(tmp_path, column, typed, value):
    rows = [{"label": "Theirs", "values": {column: typed}}]
    d2flops.table({"rows": rows}).save(tmp_path / "table.csv")
    (row,) = csv.DictReader(io.StringIO((tmp_path / "table.csv").read_text()))
    assert float(row[column]) == value


@given(st.integers(1, 99_999), st.integers(0, 2))
def test_a_figure_in_the_columns_unit_is_shown_as_it_was_published(digits, decimals):
    typed = f"{digits / 10**decimals:.{decimals}f}"
    row = {"label": "Theirs", "values": {"macs": f"{typed} G"}}
    (_, (_, shown)) = cells(row, columns=["macs"], headings={"macs": "GMACs"})
    assert shown.replace(",", "") == typed


@pytest.mark.parametrize(
    ("column", "heading", "shown"),
    [
        ("parameters", "Params", ["Params (M)", "11.49"]),
        ("parameters", "Params (k)", ["Params (k)", "11,486.63"]),
        ("parameters", "Params/M", ["Params/M", "11.49"]),
        ("parameters", "Size (millions)", ["Size (millions)", "11.49"]),
        ("macs", "GFLOPs", ["GFLOPs", "3.84"]),
        ("macs", "MFLOPs", ["MFLOPs", "3,842.98"]),
        ("macs", "FLOPs (B)", ["FLOPs (B)", "3.84"]),
        ("macs", "Top-down MACs", ["Top-down MACs (G)", "3.84"]),
        ("macs", "Swin-T FLOPs", ["Swin-T FLOPs (G)", "3.84"]),
        ("macs", "MACs (ours)", ["MACs (ours) (G)", "3.84"]),
        ("AP", "Box AP (G)", ["Box AP (G)", "40"]),
    ],
)
def test_a_heading_never_contradicts_its_figures(column, heading, shown):
    headings, row = cells(OURS, columns=[column], headings={column: heading, "label": "Method"})
    assert [headings[1], row[1]] == shown and headings[0] == "Method"


def test_a_bare_number_is_in_its_headings_unit_and_a_dash_is_no_figure():
    row = {"label": "A", "values": {"parameters": 41.3, "macs": "–", "latency": 0.25}}
    headings = {"parameters": "Params (M)", "latency": "Time (s)"}
    assert cells(row, OURS, headings=headings)[1] == ["A†", "–", "41.3", "–", "0.25"]


def test_rows_that_would_mislead_are_warned_of():
    rival = {"label": "Rival", "values": {"GFLOPs": 86}}
    rows = [{"label": "Ours"}, rival, {"label": "Other", "model": SAVED}]
    table = d2flops.table({"model": SAVED, "rows": rows, "columns": ["macs", "latency"]})
    same, untimed, _ = table.to_dict()["warnings"]
    assert same.startswith("Ours and Rival have no model or setting of their own")
    assert untimed.startswith("There is no latency for Ours, Rival and Other.")


def test_latex_cites_a_row(tmp_path):
    rows = [DETR | {"cite": "carion_2020"}, OURS | {"cite": "a:b,c"}]
    d2flops.table({"rows": rows}).save(tmp_path / "table.tex")
    latex = (tmp_path / "table.tex").read_text("utf-8")
    assert r"DETR$^\dagger$~\cite{carion_2020} &" in latex and r"Ours~\cite{a:b,c} &" in latex


@pytest.mark.detectron2
def test_analyze_sends_a_tables_file_to_the_right_command(cli):
    assert cli("analyze", CONFIGS / "table_small.yaml").is_refusal("d2flops table")


def test_the_note_says_what_a_renamed_cost_is():
    table = d2flops.table({"rows": [OURS], "headings": {"macs": "GFLOPs"}})
    assert "The column “GFLOPs” gives MACs." in str(table)


@pytest.mark.parametrize(
    ("row", "top", "words"),
    [
        ({"label": "B"}, {}, "row 2 .B.*no `model` and no `values`"),
        ({"values": {"AP": 1}}, {}, "Give it a `label`"),
        (DETR | {"set": {"width": 8}}, {}, "`set` but no `model`"),
        (DETR | {"values": {"macs": 86}}, {}, "`macs` is '86'.*86 G"),
        (DETR | {"values": {"macs": "1,5 G"}}, {}, "86 G"),
        (DETR | {"values": {"memory": "3.2 G"}}, {}, "3.5 GB"),
        (DETR | {"values": {"fps": "fast"}}, {}, "28 FPS"),
        (DETR | {"values": {"latency": "28 FPS"}}, {}, "12.5 ms"),
        (DETR | {"values": {"Params": "41 M"}}, {"columns": ["parameters"]}, "is 'parameters'"),
        (DETR | {"values": {"GFLOPs": 86}}, {}, "'GFLOPs', but the column is .*'macs'"),
        (DETR | {"values": {"params": "41 M"}}, {}, "the column is 'parameters'"),
        (DETR, {"latex_label": "a,b"}, "`latex_label` takes letters"),
        (DETR | {"cite": "a}b"}, {}, "`cite` takes letters"),
        (DETR, {"headings": {"parameters": None}}, "starts with # in quotes"),
        (DETR | {"family": "DETR"}, {}, "Use `series`"),
        (DETR, {"headings": {"mac": "G"}}, "`headings` names 'mac'.*'macs'"),
        (DETR, {"accuracy": "mAP"}, "`accuracy` names 'mAP'.*'AP'"),
        (DETR, {"accuracy": "macs"}, "`accuracy` names 'macs'"),
        (DETR, {"cost": "latency"}, "`cost` names 'latency'"),
    ],
)
def test_a_mistake_is_named_before_anything_is_built(row, top, words):
    with pytest.raises(d2flops.Error, match=words):
        d2flops.table({"rows": [{"model": "gone.py:net"}, row], **top})


def test_a_warning_for_every_row_does_not_list_them():
    (warning,) = d2flops.table({"rows": [OURS, OURS | {"label": "B"}]}).to_dict()["warnings"]
    assert warning.startswith("All rows: The heads have random weights")
    (warning,) = d2flops.table({"rows": [OURS, DETR, OURS]}).to_dict()["warnings"]
    assert warning.startswith("All rows without †: ")


def test_no_absolute_path_is_in_a_table_or_a_sweep(tmp_path):
    home = tmp_path / "Jane Roe" / "secret"
    data = write_coco(home / "data")
    shutil.copy(SUPPORT / "user_models.py", home / "nets.py")
    torch.save(tiny().state_dict(), home / "tiny.pth")
    models = [d2flops.Model(TINY, weights=home / "tiny.pth"), f"{home}/nets.py:filtering"]
    rows = [{"model": d2flops.count(model, data, mode="capacity")} for model in models]
    results = d2flops.table({"rows": rows}), d2flops.sweep(models[1], "shape", ["2x2"], data)
    for result in results:
        for suffix in ("tex", "md", "txt", "csv", "html"):
            result.save(path := tmp_path / f"table.{suffix}")
            text = path.read_text("utf-8").partition("<script>")[0]
            assert "nets.py:filtering" in text and "instances.json" in text
            assert not any(word in text for word in ("Roe", "secret", "support", tmp_path.name))


@pytest.mark.parametrize(
    ("text", "short"),
    [
        (
            "weights: /a/b/w.pth: 4 keys; data: /a/coco/, at",
            "weights: w.pth: 4 keys; data: coco/, at",
        ),
        ("hf:/models/detr [W=/a/w.pkl]", "hf:detr [W=w.pkl]"),
        (r"C:\Users\Jane Roe\a.yaml and /data", "a.yaml and data"),
        ("at /a/b.py:3 and c/d.py:4", "at b.py:3 and c/d.py:4"),
        ("COCO-Detection/r50 w/ x / 2 ../a/b https://a.org/b/c detectron2://a/b.pkl", None),
    ],
)
def test_only_absolute_paths_are_cut(text, short):
    assert without_folders(text) == (short or text)


def test_files_of_one_name_keep_the_folders_that_tell_them_apart():
    names = ["/home/me/run1/a.yaml", "/home/me/run2/a.yaml", "/home/me/b.yaml", "/home/me/b.yaml"]
    assert distinct_names(names) == ["run1/a.yaml", "run2/a.yaml", "b.yaml", "b.yaml"]
