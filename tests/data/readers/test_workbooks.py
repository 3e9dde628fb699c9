import csv
import datetime
import re
import zipfile
from contextlib import suppress

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.utils.datetime import CALENDAR_MAC_1904
from openpyxl.xml.constants import SHEET_MAIN_NS

from tests.data.rows import meaning, read
from tunesmith.data.formats.content import BrokenRowError
from tunesmith.data.readers import workbooks
from tunesmith.errors import DataError

HEADER = ["question", "answer"]
CELLS = [["Où; ou, pas?", 'Là "bas"'], ["null", "007"], ["NA", "two\nlines"], ["None", "4.50"]]
MEANT = [[("u", question), ("a*", answer)] for question, answer in CELLS]


def workbook(tmp_path, formats=(), change=None, **sheets):
    """Saves a workbook, and returns a function that reads it. `change` edits the last sheet."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for number, shown in enumerate(formats, 2):
            sheet.cell(number, 2).number_format = shown
    if change:
        change(sheet)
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
        (0.25, r"0\ %", "25 %"),
        (-4.5, '"$"#,##0.00', "-$4.50"),
        (-1234.5, r"#,##0.00_);[Red]\(#,##0.00\)", "(1,234.50)"),
        (4.5, r"[$€-407]\ #,##0.00", "€ 4.50"),
        (-0.004, "0.00", "0.00"),
        (1234.5, "#,##0.00_)", "1,234.50 "),
        (12345, "0.00E+00", "1.23E+04"),
        (0.00001234, "General", "0.00001234"),
        (0, '"Yes";"Yes";"No"', "No"),
        ("Who", '"Dr. "@', "Dr. Who"),
        ("n/a", '_(* #,##0_);_(* (#,##0);_(* "-"_);_(@_)', "n/a"),
        (datetime.time(18, 30), "h:mm AM/PM", "6:30 PM"),
        (datetime.timedelta(hours=36, minutes=5), "[h]:mm", "36:05"),
        (datetime.date(2026, 3, 4), "DD.MM.YYYY", "04.03.2026"),
        (datetime.date(2026, 3, 4), "[$-409]dddd, mmmm d", "Wednesday, March 4"),
        (True, "General", "TRUE"),
        (datetime.date(2026, 1, 31), "yyyy-mm-dd", "2026-01-31"),
        ("a_x000D_\nb", "General", "a\nb"),
        ("_xD83D__xDE00_ _x005F_x0041_", "General", "😀 _x0041_"),
    ]
    rows = [HEADER, *(["Q", value] for value, _, _ in shown)]
    found = workbook(tmp_path, [style for _, style, _ in shown], Data=rows)(notices=(notices := []))
    assert notices == []
    assert [record.value["answer"] for record in found] == [text for _, _, text in shown]


def test_several_sheets_of_rows_need_a_choice(tmp_path):
    rows = workbook(tmp_path, train=[HEADER, *CELLS], test=[HEADER, CELLS[0]])
    with pytest.raises(DataError, match=r"train, test.\nName one with --subset train,"):
        rows()
    assert [len(rows(subset=name)) for name in ("train", "test", "all")] == [4, 1, 5]
    with pytest.raises(DataError, match="Did you mean 'train'"):
        rows(subset="trian")


def outcome(reader, **options):
    notices = []
    return [list(record.value.values()) for record in reader(notices=notices, **options)], notices


def rewrite(tmp_path, part, change):
    """Edits the XML of one part of the workbook, or adds the part."""
    with zipfile.ZipFile(tmp_path / "x.xlsx") as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    parts[part] = change(parts.get(part))
    with zipfile.ZipFile(tmp_path / "x.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in parts.items():
            archive.writestr(name, text)


def add_rows(tmp_path, rows):
    end = "</sheetData>"
    rewrite(tmp_path, "xl/worksheets/sheet1.xml", lambda xml: xml.replace(end, rows + end))


def add_strings(tmp_path, strings):
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    entry = f'<Override PartName="/xl/strings.xml" ContentType="{kind}"/>'
    rewrite(
        tmp_path, "[Content_Types].xml", lambda x: x.replace("<Override", entry + "<Override", 1)
    )
    rewrite(tmp_path, "xl/strings.xml", lambda _: f'<sst xmlns="{SHEET_MAIN_NS}">{strings}</sst>')


def test_number_formats_read_as_libreoffice_shows_them_or_are_named(shared):
    with (shared.parent / "cases/formats_as_shown.csv").open(encoding="utf-8") as file:
        shown = list(csv.DictReader(file))
    found = read(shared.parent / "cases", None, "formats.xlsx", notices := [])
    others = [r.row for r, row in zip(found, shown, strict=True) if r.value != row]
    assert [notice.partition(":")[0] for notice in notices] == [f"cell B{row}" for row in others]
    assert [shown[row - 2]["question"] for row in others] == ["phone", "fraction"]


@pytest.mark.parametrize(
    ("value", "style", "text", "warning"),
    [
        (46085, "mm-dd-yy", "2026-03-04", "regional format"),
        (46085, "[$-F800]dddd, mmmm dd, yyyy", "2026-03-04", "regional format"),
        (46085, "[$-407]d. mmmm yyyy", "4. March 2026", "English names"),
        (46085, '[$-411]ggge"年"m"月"', "2026-03-04", "cannot be applied"),
        (12, "[DBNum1]General", "12", "cannot be applied"),
        (-3, "yyyy-mm-dd", "1899-12-27", "cannot be applied"),
        (2.75, "# ?/?", "2.75", "cannot be applied"),
        (1234567, '0.0,,"M"', "1234567", "cannot be applied"),
        (123456789, "000-00-0000", "123456789", "cannot be applied"),
        (-3, "[<1]0.00;0", "-3", "cannot be applied"),
    ],
)
def test_a_cell_that_may_show_something_else_is_named(tmp_path, value, style, text, warning):
    rows, (notice,) = outcome(workbook(tmp_path, [style], Data=[HEADER, ["Q", value]]))
    assert rows == [["Q", text]]
    assert re.match(f"cell B2: .*{warning}", notice)


def test_a_custom_format_settles_a_regional_date_in_either_epoch(tmp_path):
    rows = [HEADER, ["Q", datetime.date(2026, 3, 4)]]
    for change in (None, lambda sheet: setattr(sheet.parent, "epoch", CALENDAR_MAC_1904)):
        found = workbook(tmp_path, ["d/m/yyyy"], change, Data=rows)
        assert outcome(found) == ([["Q", "4/3/2026"]], [])


def test_a_merged_cell_serves_all_of_its_rows(tmp_path):
    def merge(sheet):
        for cells in ("A1:C1", "A3:A5", "C4:C5"):
            sheet.merge_cells(cells)

    rows = [["Title"], ["context", *HEADER], ["Ferry", "Q", "A"], [None, "R", "B"], [None, "S"]]
    found, _ = outcome(workbook(tmp_path, change=merge, Data=[*rows, [None, "T", "D"]]))
    assert found == [["Ferry", "Q", "A"], ["Ferry", "R", "B"], ["Ferry", "S", "B"], ["", "T", "D"]]


def test_a_merged_range_adds_no_rows(tmp_path):
    found = workbook(tmp_path, Data=[[*HEADER, "context"], ["Q", "A", "Ferry"], ["R", "B"]])
    merged = '</sheetData><mergeCells><mergeCell ref="C2:E99"/></mergeCells>'
    rewrite(tmp_path, "xl/worksheets/sheet1.xml", lambda xml: xml.replace("</sheetData>", merged))
    assert outcome(found) == ([["Q", "A", "Ferry"], ["R", "B", "Ferry"]], [])


def test_a_formula_with_no_saved_value_is_named_until_it_has_one(tmp_path):
    found = workbook(tmp_path, Data=[[*HEADER, "notes"], ["Q", "=1+1"], ["R", "B", "=2+2"]])
    needed, unused = found(notices=(notices := []))
    assert notices[0].startswith("cells B2, C3: a formula with no saved value")
    with pytest.raises(BrokenRowError, match="cell B2 is a formula with no saved value"):
        meaning(needed.value)
    assert meaning(unused.value) == [("u", "R"), ("a*", "B")]
    rewrite(tmp_path, "xl/worksheets/sheet1.xml", lambda x: re.sub("<v ?/>|<v></v>", "<v>2</v>", x))
    assert outcome(found) == ([["Q", "2", ""], ["R", "B", "2"]], [])


def test_an_error_breaks_a_row_that_needs_it_and_an_empty_result_is_only_empty(tmp_path):
    found = workbook(tmp_path, Data=[[*HEADER, "context"], ["Q", "A", "#N/A"]])
    add_rows(tmp_path, '<row><c><v>1</v></c><c t="str"><f>""</f><v></v></c></row>')
    error, empty = found()
    with pytest.raises(BrokenRowError, match="column C is #N/A"):
        meaning(error.value)
    assert empty.value == {"question": "1", "answer": "", "context": ""}


def test_a_hidden_row_is_broken_unless_it_is_asked_for(tmp_path):
    def hide(sheet):
        sheet.row_dimensions[1].hidden = sheet.row_dimensions[3].hidden = True

    found = workbook(tmp_path, change=hide, Data=[HEADER, *CELLS])
    first, hidden, *others = found()
    assert [meaning(record.value) for record in (first, *others)] == [MEANT[0], *MEANT[2:]]
    with pytest.raises(BrokenRowError, match=r"hidden.*--as-is"):
        meaning(hidden.value)
    assert outcome(found, as_is=True)[0] == CELLS


@pytest.mark.parametrize(("column", "is_needed"), [("A", False), ("C", True), ("D", True)])
def test_a_hidden_column_is_not_trained_unless_it_is_asked_for(tmp_path, column, is_needed):
    def hide(sheet):
        sheet.column_dimensions[column].hidden = True

    found = workbook(tmp_path, change=hide, Data=[["id", *HEADER, "context"], [7, "Q", "A", "C"]])
    if is_needed:
        with pytest.raises(BrokenRowError, match=f"column {column} is hidden.*--as-is"):
            meaning(found()[0].value)
    assert meaning(found(as_is=is_needed)[0].value) == [("u", "C\n\nQ"), ("a*", "A")]


def test_a_hidden_sheet_gives_way_to_a_visible_one(tmp_path):
    def hide(sheet):
        sheet.sheet_state = "hidden"

    found = workbook(tmp_path, change=hide, New=[HEADER, CELLS[0]], Old=[HEADER, CELLS[1]])
    assert outcome(found) == (CELLS[:1], ["sheets that are not used: Old"])
    assert outcome(found, subset="Old")[0] == CELLS[1:2]
    assert outcome(found, subset="all")[0] == CELLS[:1]
    assert outcome(found, subset="all", as_is=True) == (CELLS[:2], ["sheet Old is hidden"])
    found = workbook(tmp_path, change=hide, Notes=[["Read me"]], Old=[HEADER, CELLS[1]])
    with pytest.raises(DataError, match=r"sheet Old is hidden.\n.*--as-is"):
        found()


def test_a_second_table_on_a_sheet_follows_its_own_header(tmp_path):
    found = workbook(tmp_path, Data=[HEADER, CELLS[0], [], HEADER[::-1], CELLS[1][::-1]])
    assert [meaning(record.value) for record in found()] == MEANT[:2]


def test_shared_strings_join_their_runs_without_phonetic_guides(tmp_path):
    found = workbook(tmp_path, Data=[HEADER])
    runs = "<r><rPr><b/></rPr><t>At </t></r><r><t>six</t></r>"
    add_strings(
        tmp_path, f"<si><t>東京</t><rPh sb='0' eb='1'><t>トウキョウ</t></rPh></si><si>{runs}</si>"
    )
    add_rows(tmp_path, '<row><c t="s"><v>0</v></c><c t="s"><v>1</v></c></row>')
    assert outcome(found) == ([["東京", "At six"]], [])


cell = st.text(st.sampled_from('ab1 ,\t"<&\n\u2028é😀'), min_size=1).filter(str.strip)


@settings(max_examples=25)
@given(st.lists(st.tuples(cell, cell | st.integers(-(10**15), 10**15)), min_size=1, max_size=5))
def test_what_openpyxl_and_pandas_write_comes_back(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("workbook")
    meant = [[question, str(answer)] for question, answer in rows]
    found = workbook(folder, Data=[HEADER, *rows])
    assert outcome(found) == (meant, [])
    pd.DataFrame(rows, columns=HEADER).to_excel(folder / "x.xlsx", index=False)
    assert outcome(found) == (meant, [])


def test_a_damaged_workbook_gives_the_right_rows_or_is_refused(tmp_path):
    found = workbook(tmp_path, Data=[HEADER, *CELLS])
    whole = (tmp_path / "x.xlsx").read_bytes()

    @settings(max_examples=200)
    @given(st.integers(4, len(whole) - 1), st.integers(0, 7), st.booleans())
    def check(place, bit, is_cut):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << bit
        (tmp_path / "x.xlsx").write_bytes(whole[:place] if is_cut else damaged)
        with suppress(DataError):
            assert outcome(found) == (CELLS, [])

    check()


def test_a_far_row_number_adds_no_rows(tmp_path):
    found = workbook(tmp_path, Data=[HEADER])
    add_rows(tmp_path, "<row r='99999999999'><c><v>1</v></c><c><v>2</v></c></row>")
    assert outcome(found) == ([["1", "2"]], [])


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        (f"<row r='9'><c t='str'><v>{'x' * 1001}</v></c></row>", "row 9: over 1,000 characters"),
        ("<row r='9'><c r='XFE9'><v>1</v></c></row>", "row 9: over 16,384 cells in a row"),
        ("<row>" + "<c></c>" * 16_385 + "</row>", "xlsx: over 16,384 cells in a row"),
        ("<a/>" * 10**5, "over 100,000 XML tags"),
        (" " * 10**6, "over 1,000,000 bytes unpacked"),
        ("<mergeCell ref='D1:D2'/>" * 11, "over 10 merged or linked ranges"),
        ("<mergeCell ref='C2:XFD1048576'/>", "merged or linked cells"),
        ("<hyperlink ref='C2:XFD1048576'/>", "merged or linked cells"),
        ("<row><c t='s'><v>99</v></c></row>", "damaged"),
        ("<row>", "damaged"),
    ],
    ids=lambda text: text[:30],
)
def test_a_sheet_past_a_limit_is_refused(tmp_path, monkeypatch, rows, problem):
    lowered = {
        "characters in a row": 1000,
        "XML tags": 10**5,
        "bytes unpacked": 10**6,
        "merged or linked ranges": 10,
    }
    monkeypatch.setattr(workbooks, "LIMITS", workbooks.LIMITS | lowered)
    found = workbook(tmp_path, Data=[HEADER, *CELLS])
    assert len(found()) == 4
    add_rows(tmp_path, rows)
    with pytest.raises(DataError, match=problem):
        found()


def test_xml_entities_are_refused(tmp_path):
    found = workbook(tmp_path, Data=[HEADER])
    rewrite(tmp_path, "xl/workbook.xml", lambda xml: '<!DOCTYPE a [<!ENTITY b "c">]>' + xml)
    with pytest.raises(DataError, match="XML entities"):
        found()
