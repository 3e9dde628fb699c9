"""Web pages, Word documents and notebooks give the text that a person sees in them."""

import json

import docx
import pytest

from tests.data.rows import read
from tunesmith.data.readers import markup
from tunesmith.errors import DataError

PAGE = """<!DOCTYPE html><html><head><title>Tab</title><style>p {color: red}</style></head><body>
<nav><a href="/">Home</a></nav><script>track("me")</script><!-- a remark -->
<h1>Ferry</h1><p>It le<b>av</b>es at six &amp;
   noon.<span hidden>Unseen</span></p>
<ol start="3"><li>Board</li><li><p>Sit</p></li></ol>
<table><tr><th>Pier</th><th>Fare</th></tr><tr><td>4</td><td>€2</td></tr></table>
<pre>if late:
    run()</pre></body></html><p>Mind the gap.</p>"""


def lines_of(records):
    (record,) = records
    return [line for line in record.value["text"].splitlines() if line]


@pytest.mark.parametrize("name", ["page.html", "saved.txt", "page"])
def test_a_page_gives_its_text_and_layout_without_tags_or_scripts(tmp_path, name):
    assert lines_of(read(tmp_path, PAGE, name)) == [
        "Ferry",
        "It leaves at six & noon.",
        "3. Board",
        "4. Sit",
        "Pier | Fare",
        "4 | €2",
        "if late:",
        "    run()",
        "Mind the gap.",
    ]


def test_a_fragment_in_a_text_file_is_refused_and_both_remedies_work(tmp_path):
    fragment = "<div><p>One</p><p>Two</p></div>"
    with pytest.raises(DataError, match=r"name it \.html.*\n.*--as-is"):
        read(tmp_path, fragment, "a.txt")
    assert lines_of(read(tmp_path, fragment, "a.txt", as_is=True)) == [fragment]
    assert lines_of(read(tmp_path, fragment, "a.html")) == ["One", "Two"]


@pytest.fixture
def letter(tmp_path):
    document = docx.Document()
    document.add_heading("Ferry")
    document.add_paragraph("It leaves at ").add_run("six <sharp>.").bold = True
    document.add_paragraph("Board", "List Bullet")
    cells = document.add_table(1, 2).rows[0].cells
    cells[0].text, cells[1].text = "Pier", "4"
    document.save(tmp_path / "letter.docx")
    return tmp_path / "letter.docx"


def test_a_word_document_gives_its_paragraphs_lists_and_tables(tmp_path, letter):
    expected = ["Ferry", "It leaves at six <sharp>.", "- Board", "Pier | 4"]
    assert lines_of(read(tmp_path, None, letter.name)) == expected


def test_a_word_document_does_not_lose_its_equations_unasked(tmp_path):
    document, math = docx.Document(), docx.oxml.ns.nsdecls("m")
    equation = docx.oxml.parse_xml(f"<m:oMath {math}><m:r><m:t>x</m:t></m:r></m:oMath>")
    document.add_paragraph("Solve for")._p.append(equation)
    document.save(tmp_path / "a.docx")
    with pytest.raises(DataError, match=r"its equations.*\n.*--as-is"):
        read(tmp_path, None, "a.docx")
    assert lines_of(read(tmp_path, None, "a.docx", as_is=True)) == ["Solve for"]


def test_a_word_document_that_is_cut_short_or_too_large_is_refused(tmp_path, letter, monkeypatch):
    with pytest.raises(DataError, match=r"cut\.docx: damaged"):
        read(tmp_path, letter.read_bytes()[:-200], "cut.docx")
    monkeypatch.setattr(markup, "MAX_DOCX_BYTES", 1000)
    with pytest.raises(DataError, match="over 1,000 bytes of XML"):
        read(tmp_path, None, letter.name)


def test_a_notebook_gives_its_text_and_code_without_outputs(tmp_path):
    code = {"cell_type": "code", "source": ["a = 1\n", "a"], "outputs": [{"text": "1"}]}
    notebook, notices = {"cells": [{"cell_type": "markdown", "source": "# Sums"}, code]}, []
    found = lines_of(read(tmp_path, json.dumps(notebook), "a.ipynb", notices))
    assert found == ["# Sums", "```", "a = 1", "a", "```"]
    assert "outputs are left out" in str(notices)
