"""Each row of the output is its row of the input, plus the prediction."""

import csv
import datetime
import decimal
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.utils.escape import unescape

import tunesmith
from tunesmith.data.readers.json_files import parse
from tunesmith.errors import DataError
from tunesmith.prediction.writers import as_json


@pytest.fixture(scope="module")
def model(llama):
    return tunesmith.load(llama, precision="fp32", device="cpu")


@pytest.fixture
def carried(model, tmp_path):
    """Predicts on a file, and returns the output's path."""

    def predict(name, content, suffix, **options):
        if content is not None:
            (tmp_path / name).write_text(content, "utf-8")
        out = tmp_path / f"out{suffix}"
        model.predict(tmp_path / name, out, labels=["sea", "song"], overwrite=True, **options)
        return out

    return predict


def table(path):
    """A CSV file's rows, as their own cells and whether they have a prediction."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    width = header.index("prediction")
    return [header[:width], *(row[:width] for row in rows)], [bool(row[width]) for row in rows]


def objects(path):
    rows = map(json.loads, path.read_text("utf-8").splitlines())
    return [{k: v for k, v in row.items() if not k.startswith("prediction")} for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        "text,phone,handle\n- first point,+44 20 7946 0000,@jo\n",
        'text,html\nsong,"<img src=""data:image/png;base64,iVBORw0KGgoAAAA"">"\n',
        ",,text\n0,0,song\n1,1,four\n2,2,moon\n",
        "note, Text,note\n007,song,4.50\n",
    ],
)
def test_a_csv_file_keeps_its_header_and_cells(carried, text):
    rows, answered = table(carried("in.csv", text, ".csv"))
    assert rows == list(csv.reader(text.splitlines()))
    assert all(answered)


@pytest.mark.parametrize(("suffix", "separator"), [(".csv", ";"), (".tsv", "\t")])
def test_a_csv_file_keeps_its_semicolons(carried, suffix, separator):
    out = carried("in.csv", 'text;Preis\n"song; sea";4,50\nmoon;1,20\n', suffix)
    with out.open(encoding="utf-8-sig", newline="") as file:
        rows = [row[:2] for row in csv.reader(file, delimiter=separator)]
    assert rows == [["text", "Preis"], ["song; sea", "4,50"], ["moon", "1,20"]]


def test_no_formula_can_run(carried):
    formulas = ["=A", " =1", "+1+1", "-2+3", "-A1", "@SUM (1)", "+cmd|' /C calc'!x", "\tx", "-A:A"]
    content = "".join(json.dumps({"text": "song", "x": formula}) + "\n" for formula in formulas)
    (_, *rows), _ = table(carried("in.jsonl", content, ".csv"))
    assert [cell for _, cell in rows] == [f"'{formula}" for formula in formulas]


def test_blank_rows_keep_their_place(carried):
    rows, answered = table(carried("in.csv", 'text\nsong\n\nfour\n""\n \nsea\n""\n\n', ".csv"))
    assert [cell for (cell,) in rows] == ["text", "song", "", "four", "", "", "sea", ""]
    assert answered == [True, False, True, False, False, True, False]


def test_flawed_rows_keep_their_place_and_what_they_hold(carried):
    text = 'id,text\n1,song\n2,Hi, you\n3,"a "b" c"\n,\n5,sea\n'
    rows, answered = table(carried("in.csv", text, ".csv", max_broken=1))
    assert [row[0] for row in rows] == ["id", "1", "2", "3", "", "5"]
    assert (rows[2], answered) == (["2", "Hi", " you"], [True, False, False, False, True])
    cut, twice = '{"id": 2, "text": "cu', '{"text": "sea", "x": 1, "x": 2}'
    lines = f'{{"text": "song"}}\n{cut}\n{twice}\n'
    found = objects(carried("in.jsonl", lines, ".jsonl", max_broken=1))
    assert [row.get("unread_row") for row in found] == [None, cut, twice]


def test_rows_that_a_quote_has_swallowed_stop_the_job(carried):
    text = 'id,text\n0,sea\n1,"song\n2,moon\n3,14"\n'
    with pytest.raises(DataError, match=r"row 3: .*look like rows.*\n.*--as-is"):
        carried("in.csv", text, ".csv")
    assert table(carried("in.csv", text, ".csv", as_is=True))[1] == [True, True]


def test_yaml_s_values_stay_as_they_were_written(carried):
    written = {"text": "song", "zip": "01234", "time": "12:30", "land": "NO", "version": "1.10"}
    content = "- n: 3\n" + "".join(f"  {key}: {value}\n" for key, value in written.items())
    assert objects(carried("in.yaml", content, ".jsonl")) == [written | {"n": 3}]


def test_json_s_numbers_keep_their_digits():
    text = '{"a": [4.50, 1e400, 0.12345678901234567890123], "b": {"c": null}}'
    assert as_json(parse(text)) == text


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.text(),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
        max_leaves=6,
    )
)
def test_json_is_what_the_json_module_writes(value):
    assert as_json(value) == json.dumps(value, ensure_ascii=False)


def test_a_workbook_s_cells_keep_their_values(carried, tmp_path):
    cells = {
        "text": ("song", "General"),
        "amount": (1234.5678, "#,##0"),
        "share": (0.256, "0%"),
        "when": (datetime.datetime(2026, 3, 4), "mmm-yy"),
        "zip": (1234, "00000"),
        "found": ("#N/A", "General"),
    }
    sheet = (book := openpyxl.Workbook()).active
    for column, (name, (value, style)) in enumerate(cells.items(), 1):
        sheet.cell(1, column, name)
        sheet.cell(2, column, value).number_format = style
    sheet["A4"], sheet["B4"], sheet.row_dimensions[4].hidden = "sea", "none", True
    book.save(tmp_path / "in.xlsx")

    _, first, blank, last = openpyxl.load_workbook(carried("in.xlsx", None, ".xlsx")).active.rows
    assert [(cell.value, cell.number_format) for cell in first[:6]] == list(cells.values())
    assert (blank[6].value, last[0].value, bool(last[6].value)) == (None, "sea", True)
    plain = ["song", 1234.5678, 0.256, "2026-03-04", "01234", "#N/A"]
    assert list(objects(carried("in.xlsx", None, ".jsonl"))[0].values()) == plain
    assert table(carried("in.xlsx", None, ".csv"))[0][1] == list(map(str, plain))
    columns = pa.parquet.read_table(carried("in.xlsx", None, ".parquet")).to_pydict()
    assert (columns["amount"], columns["share"]) == (
        ["1234.5678", None, "none"],
        [0.256, None, None],
    )


def test_text_that_looks_like_excel_s_escape_is_escaped(carried):
    book = openpyxl.load_workbook(carried("in.csv", "text,code\nsong,Col_x0020_Name\n", ".xlsx"))
    assert unescape(book.active["B2"].value) == "Col_x0020_Name"


def test_parquet_keeps_every_type(carried, tmp_path):
    columns = {
        "text": ["song", "four"],
        "id": pa.array([2**63 + 5, 1], "uint64"),
        "share": pa.array([0.1, None], "float32"),
        "price": [decimal.Decimal("1.10"), decimal.Decimal("12345678901234567890.12")],
        "seen": pa.array([1700000000123456789, None], pa.timestamp("ns", "UTC")),
        "raw": [b"\0\xff", b"abc"],
        "counts": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
        "parts": [{"a": 1, "b": None}, {"a": None, "b": 2}],
        "none": pa.nulls(2, pa.string()),
        "kind": pa.array(["x", "y"]).dictionary_encode(),
        "took": [datetime.timedelta(days=1), None],
    }
    pa.parquet.write_table(pa.table(columns), path := tmp_path / "in.parquet")
    found = pa.parquet.read_table(carried(path.name, None, ".parquet"))
    assert found.select(list(columns)).equals(pa.parquet.read_table(path))
    first, second = objects(carried(path.name, None, ".jsonl"))
    assert (first["counts"], second["counts"]) == ({"a": 1}, {})
    assert [first[name] for name in ("id", "share", "price", "seen", "raw", "parts")] == [
        *(2**63 + 5, 0.1, "1.10", "2023-11-14T22:13:20.123456789+00:00"),
        *("AP8=", {"a": 1, "b": None}),
    ]


def test_half_a_surrogate_pair_costs_only_its_own_prediction(carried):
    content = '{"text": "song \\ud83d"}\n{"text": "four", "x\\ud83d": ["\\ud83d"]}\n'
    found = pa.parquet.read_table(carried("in.jsonl", content, ".parquet")).to_pydict()
    assert found["text"] == ["song \\ud83d", "four"]
    assert list(map(bool, found["prediction"])) == [False, True]
    assert objects(carried("in.jsonl", content, ".jsonl")) == [
        *map(json.loads, content.splitlines())
    ]


@pytest.mark.parametrize(
    ("suffix", "value"), [(".parquet", "a"), (".xlsx", "a" * 2**15)], ids=["parquet", "xlsx"]
)
def test_rows_that_the_output_cannot_hold_are_refused_before_any_work(
    carried, tmp_path, suffix, value
):
    content = "".join(json.dumps({"text": "sea", "x": x}) + "\n" for x in (1, value))
    with pytest.raises(DataError, match=r"Name a \.jsonl file"):
        carried("in.jsonl", content, suffix)
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]
