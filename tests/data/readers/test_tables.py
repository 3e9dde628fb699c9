import csv
import io
import re

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.rows import meaning, read
from tunesmith.data.formats.content import BrokenRowError
from tunesmith.data.readers import records
from tunesmith.data.readers.records import Hints, Unreadable
from tunesmith.data.readers.tables import TableRow, read_table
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


def outcome(tmp_path, text, name="x.csv", **options):
    """The rows that are read, the reason for each row that is not, and the notices."""
    notices = []
    found = read(tmp_path, text, name, notices, **options)
    rows = [list(r.value.values()) for r in found if isinstance(r.value, dict)]
    reasons = {r.row: r.value.reason for r in found if isinstance(r.value, Unreadable)}
    return rows, reasons, notices


QUOTINGS = [
    {"quoting": csv.QUOTE_MINIMAL},
    {"quoting": csv.QUOTE_ALL},
    {"quoting": csv.QUOTE_NONNUMERIC},
    {"quoting": csv.QUOTE_NONE, "escapechar": "\\"},
    {"doublequote": False, "escapechar": "\\"},
]
WORDS = ["ferry", "six", "Où", "12", "null", "Well, yes", "a; b", '"so"', '5"', "two\nlines"]
sentence = st.lists(st.sampled_from(WORDS), min_size=1, max_size=4).map(" ".join)
pairs = st.lists(st.tuples(sentence, sentence).map(list), min_size=1, max_size=6)


@given(pairs, st.sampled_from(csv.list_dialects()), st.sampled_from(QUOTINGS))
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, rows, dialect, quoting):
    csv.writer(text := io.StringIO(), dialect, **quoting).writerows([HEADER, *rows])
    found, reasons, notices = outcome(tmp_path_factory.mktemp("table"), text.getvalue())
    assert (found, reasons) == (rows, {})
    assert ["backslash" in notice for notice in notices] == [True] * ("\\" in text.getvalue())


@given(pairs, st.sampled_from(",;\t"), st.booleans())
def test_what_pandas_writes_comes_back(tmp_path_factory, rows, separator, index):
    text = pd.DataFrame(rows, columns=HEADER).to_csv(sep=separator, index=index)
    meant = [[str(number)] * index + row for number, row in enumerate(rows)]
    assert outcome(tmp_path_factory.mktemp("table"), text) == (meant, {}, [])


NOTES = "question,answer,notes\n"
SOUND = {
    "prose in front": ('"Hello, you\nthere",A\n', [["Hello, you\nthere", "A"]]),
    "quoted words": ('Q,She said "no"\n"R, S",B\n', [["Q", 'She said "no"'], ["R, S", "B"]]),
    "prose": ('Q,"Hello\nWell, yes\nOr, no"\n', [["Q", "Hello\nWell, yes\nOr, no"]]),
    "code": ('Q,"def f():\n    return a,b"\n', [["Q", "def f():\n    return a,b"]]),
    "sums": ('Q,"Costs\n1,000\n2,500"\n', [["Q", "Costs\n1,000\n2,500"]]),
    "a table in a cell": ('Q,"a,b\n1,2\n3,4"\n', [["Q", "a,b\n1,2\n3,4"]]),
    "inches": ('Q,It is 12"\nR,B\n', [["Q", 'It is 12"'], ["R", "B"]]),
    "every row ends with a comma": ("Q,A,\nR,B,\n", [["Q", "A"], ["R", "B"]]),
    "answers start with a space": ("Q, A\nR, B\n", [["Q", " A"], ["R", " B"]]),
    "a known name as a cell": ("Type?,text\nR,answer\n", [["Type?", "text"], ["R", "answer"]]),
    "a path": ("Q,C:\\\nR,B\n", [["Q", "C:\\"], ["R", "B"]]),
    "no last line break": ("Q,A", [["Q", "A"]]),
}


@pytest.mark.parametrize("form", SOUND)
def test_a_sound_table_is_read_in_silence(tmp_path, form):
    text, rows = SOUND[form]
    assert outcome(tmp_path, "question,answer\n" + text) == (rows, {}, [])


def test_roles_in_other_columns_and_tabs_in_code_are_data(tmp_path):
    rows = [["Hi", "Hello", "user", "assistant"], ["Q", "A", "user", "assistant"]]
    assert outcome(tmp_path, written([[*HEADER, "from", "to"], *rows])) == (rows, {}, [])
    rows = [["Q", "def f():\n\tx = 1\n\treturn x"]]
    assert outcome(tmp_path, written([HEADER, *rows], delimiter="\t")) == (rows, {}, [])


@pytest.mark.parametrize(
    ("row", "mended", "other"),
    [
        ("Hello, when?,At six,", '"Hello, when?",At six,', "b?,B,"),
        ("Is 1,000 much?,Yes,", '"Is 1,000 much?",Yes,', "b?,B,"),
        ("When?,At six, or so,", 'When?,"At six, or so",', "b?,B,a note"),
    ],
)
def test_an_empty_last_column_does_not_hide_a_stray_separator(tmp_path, row, mended, other):
    rows, reasons, _ = outcome(tmp_path, f"{NOTES}{row}\n{other}\n")
    assert ([row[0] for row in rows], list(reasons)) == (["b?"], [2])
    assert "needs quotes around it" in reasons[2]
    rows, reasons, _ = outcome(tmp_path, f"{NOTES}{mended}\n{other}\n")
    assert (rows[0][:2], reasons) == (next(csv.reader([mended]))[:2], {})


SWALLOWED = [["Start it.", '"To be or not'], ["Who?", "Shakespeare"], ["How wide?", 'It is 12"']]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("rows", [SWALLOWED, SWALLOWED[::2]])
def test_a_quote_that_swallows_rows_is_reported_and_both_remedies_work(tmp_path, separator, rows):
    text = "".join(separator.join(row) + "\n" for row in [HEADER, *rows, ["d?", "D"]])
    found, reasons, _ = outcome(tmp_path, text)
    assert found == [["d?", "D"]]
    assert f"takes in lines 2 to {len(rows) + 1}" in reasons[2]
    assert outcome(tmp_path, written([HEADER, *rows], delimiter=separator)) == (rows, {}, [])
    one_row = text.replace("Start it.", '"Start it."')
    _, *meant = csv.reader(io.StringIO(one_row), delimiter=separator)
    assert outcome(tmp_path, one_row) == (meant, {}, [])


@pytest.mark.parametrize("opening", ["12 inch", "Well, 12 inch"])
def test_each_swallowed_row_is_broken_even_if_the_file_quotes_elsewhere(tmp_path, opening):
    cell = f"{opening}\nR0?,B0\nR1?,B1\nOther size?,14"
    text = f'question,answer\n"Hi, you",A\nSize?,"{cell}"\nLast?,Yes\n'
    found, reasons, _ = outcome(tmp_path, text)
    assert (found, list(reasons)) == ([["Hi, you", "A"], ["Last?", "Yes"]], [3, 4, 5, 6])
    assert "--as-is" in reasons[3]
    found, reasons, _ = outcome(tmp_path, text, as_is=True)
    assert (found[1], reasons) == (["Size?", cell], {})


def test_rows_above_the_header_are_not_taken_for_a_title(tmp_path):
    text = written([[f"Q{n}?", "A."] for n in range(9)]) + CLEAN
    with pytest.raises(DataError, match=r"the header is row 10.*\n.*--as-is"):
        read(tmp_path, text, "x.csv")
    assert outcome(tmp_path, text, as_is=True)[0] == CELLS


@pytest.mark.parametrize(
    "rows",
    [
        [*SWALLOWED, ["Say it.", 'She said "no" to him'], ["And?", '"Quoted"']],
        [SWALLOWED[0], ["Who?", "Shakespeare"]],
    ],
)
def test_a_tsv_that_shows_it_has_no_quoting_is_read_line_by_line(tmp_path, rows):
    text = written([HEADER, *rows], delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None)
    assert outcome(tmp_path, text, "x.tsv") == (rows, {}, [])


@pytest.mark.parametrize(
    "second",
    [
        "answer,question\nB,b?\n",
        "\ufeffAnswer, Question\nB,b?\n",
        "id,question,answer\n7,b?,B\n",
        "completion,prompt\nB,b?\n",
        "response,id,instruction\nB,7,b?\n",
    ],
)
def test_a_joined_file_s_rows_follow_their_own_header(tmp_path, second):
    found = read(tmp_path, "question,answer\na?,A\n" + second, "x.csv", notices := [])
    assert [meaning(record.value) for record in found] == [
        [("u", "a?"), ("a*", "A")],
        [("u", "b?"), ("a*", "B")],
    ]
    assert notices == ["row 3: read as a new header, for the rows below it"]


def test_a_joined_file_with_another_separator_is_refused_until_it_is_apart(tmp_path):
    first, second = "question,answer\na?,A\n", "question;answer\nb?;Well, B\n"
    with pytest.raises(DataError, match="row 3: a second header, with another separator"):
        read(tmp_path, first + second, "x.csv")
    assert [outcome(tmp_path, text)[0] for text in (first, second)] == [
        [["a?", "A"]],
        [["b?", "Well, B"]],
    ]


def test_two_columns_of_one_name_are_reported_if_they_are_used_and_differ(tmp_path):
    same, other = read(tmp_path, "question,answer,answer,x,x\nQ,A,A,1,2\nQ,A,B,1,2\n", "x.csv")
    assert meaning(same.value) == [("u", "Q"), ("a*", "A")]
    with pytest.raises(BrokenRowError, match="two fields are named `answer`"):
        meaning(other.value)


@pytest.mark.parametrize("separator", ",\t")
def test_a_file_that_ends_inside_a_quoted_cell_says_so(tmp_path, separator):
    rows, reasons, _ = outcome(tmp_path, 'question,answer\nQ,A\nR,"At si'.replace(",", separator))
    assert rows == [["Q", "A"]]
    assert "cut short" in reasons[3]


@st.composite
def damaged_tables(draw):
    """Rows, and their text with one accident. Each row's last cell is empty or a number."""
    separator = draw(st.sampled_from(",;\t"))
    rows = draw(st.lists(st.tuples(sentence, sentence).map(list), min_size=4, max_size=6))
    note = draw(st.sampled_from(["", "7"]))
    rows = [[*row, note] for row in rows]
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    head = written([[*HEADER, "notes"]], delimiter=separator, quoting=quoting)
    text = written(rows, delimiter=separator, quoting=quoting)
    # The places that are outside quoted cells, and the quotes that open and close those.
    outside = [i for i in range(len(text)) if text.count('"', 0, i) % 2 == 0]
    outside = [i for i in outside if text[i - 1 : i + 1] != '""']
    quotes = [i for i in outside if text[i] == '"'] + [i - 1 for i in outside if text[i - 1] == '"']
    starts = [i for i in outside if text[i - 1] in (separator, "\n")]
    accidents = {
        "stray separator": (outside, separator, 0),
        "lost separator": ([i for i in outside if text[i] == separator], "", 1),
        "stray quote": (starts, '"', 0),
        "lost quote": (quotes or starts, "" if quotes else '"', bool(quotes)),
        "cut": ([i for i in range(len(text)) if not note or text[i] != note], "", len(text)),
    }
    places, put, taken = accidents[draw(st.sampled_from(list(accidents)))]
    place = draw(st.sampled_from(places))
    return rows, head + text[:place] + put + text[place + taken :]


@settings(max_examples=200)
@given(damaged_tables())
def test_a_damaged_table_gives_the_right_rows_or_a_report(tmp_path_factory, table):
    rows, text = table
    try:
        found, reasons, notices = outcome(tmp_path_factory.mktemp("table"), text)
    except DataError as error:
        assert re.search(r"line \d+: a cell opens with a quote", str(error))  # noqa: PT017
        return
    meant = [row[:2] for row in rows]
    for question, answer, _ in found:
        if question and answer and [question, answer] not in meant:
            # A quote inside an unquoted cell is text: inches, say, or a TSV with no quoting.
            assert reasons or notices or '"' in question + answer


@given(pairs, pairs, st.permutations(range(3)), st.booleans())
def test_joined_tables_keep_their_columns(tmp_path_factory, first, second, order, has_id):
    table = [[*HEADER, "id"], *([*row, "7"] for row in second)]
    table = [[row[i] for i in order if has_id or i < 2] for row in table]
    found = read(tmp_path_factory.mktemp("table"), written([HEADER, *first, *table]), "x.csv")
    assert [[record.value[name] for name in HEADER] for record in found] == first + second


@pytest.mark.parametrize("cell", ["x", '"x"'])
def test_a_row_of_too_many_cells_is_refused(tmp_path, cell):
    assert len(read(tmp_path, f"question,answer\nQ,A{f',{cell}' * 16_382}\n", "x.csv")) == 1
    with pytest.raises(DataError, match="line 2: a row of more than 16,384 cells"):
        read(tmp_path, f"question,answer\nQ,A{f',{cell}' * 16_383}\n", "x.csv")


def test_ten_times_the_columns_cost_about_ten_times_as_much():
    def names_compared(columns):
        sizes = []

        def is_header(names):
            sizes.append(len(names := set(names)))
            return names >= set(HEADER) or names >= {"prompt", "completion"}

        more = [f"c{column}" for column in range(columns)]
        rows = [[*HEADER, *more], ["prompt", "completion", *["x"] * columns]]
        (notice,) = read_table(map(TableRow, (1, 2), rows), Hints(is_header))
        assert "new header" in notice
        return sum(sizes)

    assert names_compared(2000) < 20 * names_compared(200)


def test_a_row_s_limit_counts_all_of_its_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_CHARACTERS", 100)
    with pytest.raises(DataError, match="line 2: a row that is longer than 100 characters"):
        read(tmp_path, written([["text"], ["line\n" * 30]]), "x.csv")
    assert len(read(tmp_path, written([["text"], *[["line\n" * 15]] * 2]), "x.csv")) == 2


@pytest.mark.parametrize(
    ("row", "count"), [("Q,A", "2 cells"), ("Q", "1 cell"), ("Q,A,,", "4 cells")]
)
def test_a_row_of_the_wrong_width_is_reported_and_not_repaired(tmp_path, row, count):
    rows, reasons, _ = outcome(tmp_path, f"{NOTES}R,B,\n{row}\n")
    assert rows == [["R", "B", ""]]
    assert reasons[3].startswith(f"it has {count} and the header 3")


def test_files_joined_with_no_line_break_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"row 2: a second header, .* no line of its own"):
        read(tmp_path, "question,answer\na?,Aanswer,question\nB,b?\n", "x.csv")
