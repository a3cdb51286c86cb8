"""The LaTeX, through pdflatex."""

import json
import subprocess

import pytest
from helpers import SUPPORT, TESTS, program, text_of_pdf
from hypothesis import given, settings
from hypothesis import strategies as st

import d2flops
from d2flops.render.document import Cell, Document, Table
from d2flops.render.writers.latex import as_latex

SAVED = TESTS / "reports" / "schema_1.json"


def compiled(folder, latex, packages="booktabs"):
    """The path of the PDF."""
    preamble = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
    (folder / "paper.tex").write_text(f"{preamble}\n{latex}\\end{{document}}\n", "utf-8")
    command = [program("pdflatex"), "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and "Missing character" not in done.stdout, done.stdout[-1500:]
    return folder / "paper.pdf"


def test_a_table_with_greek_letters_and_commands_in_its_names(cli, tmp_path):
    labels = ["Ours (α=0.5, λ₁)", r"\input{x} 100% & more", "[1] *a*"]
    rows = [{"label": label, "model": str(SAVED), "values": {"AP_Σ": "4.0"}} for label in labels]
    (tmp_path / "table.yaml").write_text(json.dumps({"caption": "Costs of β #1", "rows": rows}))
    latex = cli("table", tmp_path / "table.yaml", "--format=latex").out
    text = "".join(text_of_pdf(compiled(tmp_path, latex)).split())
    for words in ("Table1:Costsofβ#1.", "Ours(α=0.5,λ1)", "100%&more", "[1]*a*"):
        assert words in text


@pytest.mark.parametrize(
    ("packages", "columns"),
    [
        ("booktabs", "parameters macs backbone neck head"),
        ("booktabs,graphicx", "parameters macs flops fvcore activations backbone neck head memory"),
    ],
)
def test_a_table_stays_within_the_page(cli, tmp_path, packages, columns):
    rows = [{"label": "Mask R-CNN R18-FPN", "model": str(SAVED)}]
    (tmp_path / "table.yaml").write_text(json.dumps({"columns": columns.split(), "rows": rows}))
    compiled(tmp_path, cli("table", tmp_path / "table.yaml", "--format=latex").out, packages)
    assert "Overfull" not in (tmp_path / "paper.log").read_text("latin-1")


@pytest.mark.parametrize(
    "words",
    [
        ("analyze", f"{SUPPORT / 'user_models.py'}:hostile_names", "--shape=2x2", "--by-layer"),
        ("compare", SAVED, SAVED),
    ],
)
def test_reports_and_comparisons(cli, tmp_path, words):
    assert "MACs" in text_of_pdf(compiled(tmp_path, cli(*words, "--format=latex").out))


def test_a_table_and_its_figure_compile_together(tmp_path):
    rows = [
        {"label": "Ours & co", "model": SAVED, "values": {"AP": 40}},
        {"label": "DETR_50", "values": {"AP": 42, "macs": "86 G"}},
    ]
    table = d2flops.table({"rows": rows, "headings": {"parameters": "#Params"}})
    table.save(tmp_path / "table.tex")
    table.save(tmp_path / "figure.pdf")
    body = r"\input{table}\begin{figure}\includegraphics{figure}\end{figure}"
    text = text_of_pdf(compiled(tmp_path, body, "booktabs,graphicx"))
    text = " ".join(text.replace("-\n", "").split())
    assert text.count("Ours & co") == 2 and "Quoted as published" in text and "Best trade" in text
    assert "Overfull" not in (tmp_path / "paper.log").read_text("latin-1")


def in_every_place(texts):
    tables = [Table("", [text], [[Cell(text)], [Cell(text)]], note=text) for text in texts]
    return "\\clearpage\n".join(
        as_latex(Document(text, text, [table], [text], [(text, text)], [], caption=f"x{text}"))
        for text, table in zip(texts, tables, strict=True)
    )


def test_every_letter_and_symbol_of_the_common_blocks(tmp_path):
    codes = [*range(0x530), *range(0x1E00, 0x2800), *range(0xFB00, 0xFB07), *range(0xFF00, 0xFF60)]
    texts = ["".join(map(chr, codes[n : n + 40])) for n in range(0, len(codes), 40)]
    assert compiled(tmp_path, in_every_place(texts)).exists()


@settings(max_examples=5)
@given(st.lists(st.text(max_size=12), min_size=30, max_size=30))
def test_any_text(tmp_path_factory, texts):
    assert compiled(tmp_path_factory.mktemp("latex"), in_every_place(texts)).exists()
