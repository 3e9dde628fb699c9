import csv
import datetime
import io

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.rows import meaning, read
from tunesmith.data.readers.records import Unreadable
from tunesmith.errors import DataError

HEADER = ["question", "answer"]
CELLS = [["Où; ou, pas?", 'Là "bas"'], ["null", "007"], ["NA", "two\nlines"], ["None", "4.50"]]
MEANT = [[("u", question), ("a*", answer)] for question, answer in CELLS]


def written(rows, **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


CLEAN = written([HEADER, *CELLS])
SAVED = {
    "clean": CLEAN,
    "semicolons": written([HEADER, *CELLS], delimiter=";"),
    "tabs": written([HEADER, *CELLS], delimiter="\t"),
    "bars": written([HEADER, *CELLS], delimiter="|"),
    "all quoted": written([HEADER, *CELLS], quoting=csv.QUOTE_ALL),
    "Excel's line": "sep=^\n" + written([HEADER, *CELLS], delimiter="^"),
    "mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": written([HEADER, *CELLS], delimiter="\t").encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "title": written([["Our FAQ, 2026", ""], [], ["text", ""], HEADER, *CELLS], delimiter=";"),
    "empty rows": written([[], HEADER, ["", ""], *CELLS, [" "], ["", ""]]),
    "keys": written([[" Question", "ANSWER "], *CELLS]),
    "more columns": written([["", *row[::-1], "x", ""] for row in [HEADER, *CELLS]]),
    "spaces": "".join(", ".join(written([[c]])[:-1] for c in r) + "\n" for r in [HEADER, *CELLS]),
    "joined": written([HEADER, *CELLS[:2]]) + "\ufeff" + written([HEADER, *CELLS[2:]]),
    "fence": f"```csv\n{CLEAN}```\n",
}


@pytest.mark.parametrize("name", ["x.csv", "X.TSV"])
@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it_reads_as_a_clean_one(tmp_path, form, name):
    assert [meaning(record.value) for record in read(tmp_path, SAVED[form], name)] == MEANT


def test_excel_s_unicode_text_is_a_table_and_prose_is_not(tmp_path):
    assert [meaning(record.value) for record in read(tmp_path, SAVED["UTF-16"], "x.txt")] == MEANT
    for prose in (
        "Text, and more\nof it\n",
        "text\nof a book\n",
        "Input, output, and more\nA, b\n",
    ):
        assert [meaning(record.value) for record in read(tmp_path, prose, "x.txt")] == [prose]


cell = st.text(st.sampled_from('ab ,;\t"\n\u2028\x85é'), min_size=1).filter(str.strip)


@given(st.lists(st.tuples(cell, cell), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_any_cells_arrive_as_they_were_written(tmp_path_factory, rows, separator):
    text = written([HEADER, *rows], delimiter=separator)
    found = read(tmp_path_factory.mktemp("table"), text, "x.csv")
    assert [tuple(record.value.values()) for record in found] == rows
    assert [record.row for record in found] == list(range(2, len(rows) + 2))


def test_a_lone_column_keeps_its_commas(tmp_path):
    found = read(tmp_path, written([["text"], ["a; b"], ["c, d"]]), "x.csv")
    assert [meaning(record.value) for record in found] == ["a; b", "c, d"]


def test_a_stray_separator_or_quote_is_reported_and_never_shifts_cells(tmp_path):
    found = read(tmp_path, 'question,answer\nWho, me?,Yes\n"A "b" c",d\nQ,A\n', "x.csv")
    assert [type(record.value) for record in found] == [Unreadable, Unreadable, dict]
    with pytest.raises(DataError, match="line 2: a cell opens with a quote"):
        read(tmp_path, 'question,answer\nQ,"A\nR,B\n', "x.csv")


def test_a_label_is_not_a_header_and_a_last_separator_is_not_a_column(tmp_path):
    first, *_ = read(tmp_path, "utterance,intent\nhi,greet\nsms Bob,text\ncall,phone\n", "x.csv")
    assert first.value == {"utterance": "hi", "intent": "greet"}
    sound, stray = read(tmp_path, "question,answer,\nQ,A,\nIs it?,Yes, it is\n", "x.csv")
    assert (type(sound.value), type(stray.value)) == (dict, Unreadable)


def test_tsv_with_no_quoting_keeps_its_quotes(tmp_path):
    rows = [['"Hi" she said', "A"], ["Q", 'a 5" nail']]
    found = read(tmp_path, "".join(f"{q}\t{a}\n" for q, a in [HEADER, *rows]), "x.tsv")
    assert [list(record.value.values()) for record in found] == rows


def workbook(tmp_path, formats=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for number, shown in enumerate(formats, 2):
            sheet.cell(number, 2).number_format = shown
    book.save(tmp_path / "x.xlsx")
    return lambda **options: read(tmp_path, None, "x.xlsx", **options)


def test_a_workbook_s_table_is_found_past_notes_and_margins(tmp_path):
    table = [["FAQ"], [], *([None, *row] for row in [HEADER, *CELLS]), [None, None, None]]
    table[3].append("a note beside it")
    found = workbook(tmp_path, Notes=[["Read me"]] * 9, Data=table)()
    assert [meaning(record.value) for record in found] == MEANT
    assert [record.row for record in found] == [4, 5, 6, 7]


def test_a_cell_is_the_text_that_excel_shows(tmp_path):
    shown = [
        (4.0, "General", "4"),
        (0.1 + 0.2, "General", "0.3"),
        (7, "000", "007"),
        (4.5, "0.00", "4.50"),
        (1234567, "#,##0", "1,234,567"),
        (0.25, "0%", "25%"),
        (2.5, "0", "3"),
        (4.5, '"$"#,##0.00', "$4.50"),
        (datetime.time(9, 30), "h:mm", "9:30"),
        (True, "General", "TRUE"),
        (datetime.date(2026, 1, 31), "yyyy-mm-dd", "2026-01-31"),
        ("a_x000D_\nb", "General", "a\nb"),
        ("#N/A", "General", ""),
    ]
    rows = [HEADER, *(["Q", value] for value, _, _ in shown)]
    found = workbook(tmp_path, [style for _, style, _ in shown], Data=rows)()
    assert [record.value["answer"] for record in found] == [text for _, _, text in shown]


def test_several_sheets_of_rows_need_a_choice(tmp_path):
    rows = workbook(tmp_path, train=[HEADER, *CELLS], test=[HEADER, CELLS[0]])
    with pytest.raises(DataError, match=r"train, test.\nName one with --subset 'train'"):
        rows()
    assert [len(rows(subset=name)) for name in ("train", "test", "all")] == [4, 1, 5]
    with pytest.raises(DataError, match="Did you mean 'train'"):
        rows(subset="trian")
