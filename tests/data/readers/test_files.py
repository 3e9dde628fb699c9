import bz2
import codecs
import gzip
import io
import json
import lzma
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pypdf
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.data.rows import meaning, read, turn
from tunesmith.data import readers
from tunesmith.data.readers import documents, files, json_files, records
from tunesmith.data.readers.records import Unreadable
from tunesmith.errors import DataError

ROWS = [{"question": "Où?", "answer": "Là “bas”"}, {"question": "B", "answer": "two\nlines"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


SAVED = {
    "clean": LINES,
    "crlf": LINES.replace("\n", "\r\n"),
    "mark": codecs.BOM_UTF8 + LINES.encode(),
    "joined": "".join("\ufeff" + line + "\n" for line in LINES.splitlines()),
    "utf-16": LINES.encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + LINES.encode("utf-16-be"),
    "blank lines": "\n \n" + LINES.replace("\n", "\n\n"),
    "no last newline": LINES.rstrip(),
    "commas": LINES.replace("}\n", "},\n"),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "array of lines": "[\n" + ",\n".join(LINES.splitlines()) + "\n]",
    "indented objects": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped lines": '{"data": [\n' + ",\n".join(LINES.splitlines()) + "\n]}",
    "comments": "// rows\n" + LINES + "# end\n",
    "fence": f"```json\n{json.dumps(ROWS, indent=1)}\n```\n",
    "wrapped, with more": json.dumps({"data": ROWS, "about": {"version": [1]}}),
    "wrapped, after more": json.dumps({"version": 1, "data": ROWS}),
    "columns": json.dumps({key: {"0": ROWS[0][key], "1": ROWS[1][key]} for key in ROWS[0]}),
    "wrapped after a line": '{"version": 1,\n "faqs": [\n'
    + ",\n".join(LINES.splitlines())
    + "\n]}",
    "by id": json.dumps({"a": ROWS[0], "b": ROWS[1]}),
    "splits": json.dumps({"test": ROWS[:1], "train": ROWS}),
    "wrapped": json.dumps({"data": ROWS}, indent=2),
}


@pytest.mark.parametrize("name", ["data.jsonl", "DATA.JSON"])
@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, form, name):
    assert [record.value for record in read(tmp_path, SAVED[form], name)] == ROWS


@pytest.mark.parametrize("name", ["data.jsonl.txt", "data.jsonl.bak", "data"])
def test_jsonl_under_any_name_is_still_rows(tmp_path, name):
    assert [record.value for record in read(tmp_path, LINES, name)] == ROWS


@given(st.lists(st.text(), min_size=1, max_size=4))
def test_any_text_survives_a_jsonl_file(tmp_path_factory, texts):
    rows = [{"text": text + "\u2028\u2029\x85"} for text in texts]
    content = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert [r.value for r in read(tmp_path_factory.mktemp("rows"), content)] == rows


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_text_file_is_one_document_with_its_white_space(tmp_path, line_end):
    text = "def f():\n\treturn 1\n\n\n# end\n"
    (record,) = read(tmp_path, text.replace("\n", line_end), "code.py")
    assert meaning(record.value) == text


def test_a_split_is_taken_from_an_object_and_a_row_s_own_list_is_not(tmp_path):
    splits = json.dumps({"train": ROWS[:1], "test": ROWS[1:]})
    assert [record.value for record in read(tmp_path, splits, split="test")] == ROWS[1:]
    row = {"examples": ROWS[:1], **ROWS[1]}
    assert [record.value for record in read(tmp_path, json.dumps(row))] == [row]


def test_an_odd_column_is_harmless_and_a_short_float_stays_short(tmp_path):
    columns = {"question": ["Q"], "answer": pa.array([0.1], "float32")}
    table = pa.table(columns | {"seen": pa.array([2**60], pa.timestamp("ms"))})
    pa.parquet.write_table(table, tmp_path / "x.parquet")
    assert meaning(read(tmp_path, None, "x.parquet")[0].value) == [("u", "Q"), ("a*", "0.1")]


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_broken_line_costs_only_itself(tmp_path, place):
    lines = LINES.splitlines()
    lines.insert(place, '{"question": "cut')
    found = read(tmp_path, "\n".join(lines))
    broken = found.pop(place)
    assert (broken.row, type(broken.value)) == (place + 1, Unreadable)
    assert [record.value for record in found] == ROWS


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ('[\n{"a": 1},\n{"a" 2}\n]', "x.json", r"x.json, line 3: not valid JSON"),
        (LINES.encode() + b'{"text": "\xff"}', "x.jsonl", r"x.jsonl, line 3: .* not valid UTF-8"),
        ('[\n{"a": 1},\n]', "x.json", r"x.json, line \d: not valid JSON"),
        (b"\x89PNG\0\0", "x.txt", "not a text file"),
        ("[" * 100_000, "x.json", "nested too deeply"),
        ("a,b\n1,2\n", "x.docx", "not a text file"),
    ],
)
def test_an_unreadable_file_is_named_with_its_line(tmp_path, content, name, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, content, name)


def test_an_overlong_line_is_refused_but_an_array_on_one_line_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_CHARACTERS", 60)
    with pytest.raises(DataError, match="line 3: a row that is longer than 60"):
        read(tmp_path, LINES + json.dumps({"text": "x" * 99}))
    assert len(read(tmp_path, json.dumps(ROWS * 9))) == 18


def test_a_row_that_is_nested_past_the_limit_costs_only_itself(tmp_path):
    deep = ['{"text": "x", "id": ' + "[" * depth + "]" * depth + "}" for depth in (90, 110, 9999)]
    found = [record.value for record in read(tmp_path, "\n".join(deep))]
    assert found[0]["text"] == "x"
    assert all("nested too deeply" in value.reason for value in found[1:])


def zstd(data):
    return b"".join(pa.compress(half, "zstd", asbytes=True) for half in (data[:9], data[9:]))


@pytest.mark.parametrize("name", ["x.jsonl.gz", "x.jsonl"])
@pytest.mark.parametrize("compress", [gzip.compress, zstd, bz2.compress, lzma.compress])
def test_a_compressed_file_is_known_by_its_bytes_and_must_be_whole(tmp_path, compress, name):
    packed = compress(LINES.encode("utf-16"))
    assert [record.value for record in read(tmp_path, packed, name)] == ROWS
    with pytest.raises(DataError, match="damaged or cut short"):
        read(tmp_path, packed[:-9], name)


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


@pytest.mark.parametrize("write", [pa.parquet.write_table, pa.feather.write_feather, write_stream])
def test_columns_are_rows_again_without_each_other_s_keys(tmp_path, write):
    rows = [{"text": "x", "tools": [{"arguments": {key: 1}}]} for key in "ab"] * 300
    write(pa.Table.from_pylist(rows), str(tmp_path / "table"))
    saved = (tmp_path / "table").read_bytes()
    for content in (saved, gzip.compress(saved)):
        assert [record.value for record in read(tmp_path, content, "x.bin")] == rows
    with pytest.raises(DataError, match="damaged or cut short"):
        read(tmp_path, saved[: len(saved) // 2], "x.parquet")


@pytest.mark.parametrize("dump", [yaml.safe_dump, yaml.safe_dump_all, json.dumps])
def test_yaml_holds_rows(tmp_path, dump):
    assert [record.value for record in read(tmp_path, dump(ROWS), "x.yml")] == ROWS


@pytest.mark.parametrize("answer", ["no", "007", "1.10", "12:30", "2026-13-45", "=", "1_000"])
def test_yaml_s_values_keep_their_spelling(tmp_path, answer):
    (record,) = read(tmp_path, f"- question: Q\n  answer: {answer}\n", "x.yaml")
    assert meaning(record.value) == [("u", "Q"), ("a*", answer)]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("- question: a\n  answer: b\n  question: c\n", "line 3: .* `question` stands twice"),
        ("- question: a\n\tanswer: b\n", "line 2: not valid YAML"),
        ("- !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("[" * 100_000, "line 1: not valid YAML: .*nest"),
        ("- &a {text: *a}", "line 1: its aliases"),
        ("text: x\n" + BOMB, r"line \d+: its aliases make the file over 100 times"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_yaml_is_refused_with_its_place(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, content, "x.yaml")


def qna(tmp_path, **document):
    found = read(tmp_path, yaml.safe_dump({"created_by": "a", **document}), "qna.yaml")
    return [
        f"{r.where}: {r.value.reason}" if isinstance(r.value, Unreadable) else meaning(r.value)
        for r in found
    ]


def test_a_skill_s_context_is_in_its_prompt_and_knowledge_s_is_not(tmp_path):
    pair = {"question": "Q\n", "answer": "A\n"}
    closed, grounded = [("u", "Q"), ("a*", "A")], [("u", "C\n\nQ"), ("a*", "A")]
    skills = [pair, pair | {"context": "C\n"}]
    assert qna(tmp_path, version=2, seed_examples=skills) == [closed, grounded]
    assert qna(tmp_path, version=2, seed_examples=skills, document={}) == [closed, closed]
    knowledge = [{"context": "C", "questions_and_answers": [pair, pair]}]
    assert qna(tmp_path, version=3, seed_examples=knowledge, document={}) == [closed, closed]


def test_a_broken_qna_entry_is_named_with_its_missing_field(tmp_path):
    seeds = [{"context": "C", "questions_and_answers": [{"answer": "A"}]}, {"context": "C"}]
    assert qna(tmp_path, version=3, seed_examples=seeds, document={}) == [
        "seed example 1, pair 1: `question` is missing or empty",
        "seed example 2: `questions_and_answers` is missing or empty",
    ]
    assert qna(tmp_path, version=3) == [": `seed_examples` is missing or empty"]


def pdf(path, *pages, password=None):
    from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

    def names(**entries):
        return DictionaryObject({NameObject(f"/{key}"): v for key, v in entries.items()})

    font = names(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    writer = pypdf.PdfWriter()
    for text in pages:
        page, stream = writer.add_blank_page(300, 300), DecodedStreamObject()
        stream.set_data(f"BT /F 12 Tf 20 200 Td ({text}) Tj ET".encode())
        page.update(names(Resources=names(Font=names(F=font))))
        page.replace_contents(stream)
    if password:
        writer.encrypt(password)
    writer.write(path)
    return path.read_bytes()


def test_a_pdf_is_one_document(tmp_path):
    notices, path = [], tmp_path / "made"
    (record,) = read(tmp_path, pdf(path, "The ferry", "", "sails."), "x.pdf", notices)
    assert meaning(record.value) == "The ferry\n\nsails."
    assert not notices
    for content, message in [
        (pdf(path, ""), "may be a scan"),
        (pdf(path, "x", password="secret"), "is encrypted"),
        (pdf(path, "x")[:200], "damaged"),
    ]:
        with pytest.raises(DataError, match=message):
            read(tmp_path, content, "x.pdf")


def with_pictures(path, texts, pictures):
    """A PDF whose pages have these texts, and on some pages a picture of the given size."""
    writer = pypdf.PdfWriter(io.BytesIO(pdf(path, *texts)))
    for number, size in pictures.items():
        Image.new("L", size).save(scan := io.BytesIO(), "PDF")
        writer.pages[number].merge_page(pypdf.PdfReader(scan).pages[0])
    writer.write(path)


@pytest.mark.parametrize("stamp", ["", "Scanned with a phone"])
def test_a_pdf_does_not_lose_its_scanned_pages_unasked(tmp_path, stamp):
    with_pictures(tmp_path / "x.pdf", ["The ferry", stamp, "sails."], {1: (600, 600)})
    with pytest.raises(DataError, match=r"cannot be read: 2\. .*OCR.*\n.*--as-is"):
        read(tmp_path, None, "x.pdf")
    (record,) = read(tmp_path, None, "x.pdf", as_is=True)
    assert meaning(record.value).endswith("sails.")


def test_a_cover_a_logo_and_a_rare_illustration_are_no_scans(tmp_path):
    for texts, pictures in [
        (["", "a", "b", "c"], {0: (600, 600)}),
        (["a", "b"], {1: (60, 60)}),
        (["a"] * 20 + [""], {20: (600, 600)}),
    ]:
        with_pictures(tmp_path / "x.pdf", texts, pictures)
        (record,) = read(tmp_path, None, "x.pdf")
        assert meaning(record.value).split() == list(filter(None, texts))


@pytest.mark.parametrize(("dump", "name"), [(json.dumps, "x.json"), (yaml.safe_dump, "x.yaml")])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_system_prompt_beside_the_rows_is_that_of_each(tmp_path, dump, name, is_first):
    chat = [turn("system", "Its turn."), turn("user", "Q"), turn("assistant", "A")]
    rows = [ROWS[0], ROWS[1] | {"system": "Its own."}, {"messages": chat}]
    fields = [("system", "In French."), ("tools", [{"name": "f"}]), ("data", rows)]
    text = dump(dict(fields if is_first else fields[::-1]), sort_keys=False)
    found = [meaning(record.value)[0] for record in read(tmp_path, text, name)]
    assert found == [("s", "In French."), ("s", "Its own."), ("s", "Its turn.")]


def test_yaml_that_would_lose_text_is_read_only_as_is(tmp_path):
    content = "- question: Q\n  answer: Use pier #4\n"
    with pytest.raises(DataError, match=r"line 2: YAML takes ` #`.*\n.*--as-is"):
        read(tmp_path, content, "x.yaml")
    assert len(read(tmp_path, content, "x.yaml", as_is=True)) == 1


def test_two_lists_of_rows_need_a_choice_and_a_list_of_something_else_does_not(tmp_path):
    content = json.dumps({"data": ROWS[:1], "more": ROWS})
    (record,) = read(tmp_path, content)
    assert "(data, more); name one with --split" in record.value.reason
    assert len(read(tmp_path, content, split="data")) == 1
    assert len(read(tmp_path, json.dumps({"data": ROWS, "links": [{"next": 2}]}))) == 2


def test_json_that_is_parsed_whole_is_refused_past_its_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_WHOLE_VALUES", 100)
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 1000)
    assert len(read(tmp_path, json.dumps(ROWS * 100))) == 200
    with pytest.raises(DataError, match=r"over \d+ values.\n.*JSONL"):
        read(tmp_path, json.dumps([{"text": [1] * 1000}]))
    with pytest.raises(DataError, match=r"the limit for compressed JSON.\n.*JSONL"):
        read(tmp_path, gzip.compress(json.dumps([{"text": "a" * 10**6}]).encode()))


def test_files_read_the_same_where_the_locale_is_ascii(tmp_path):
    files = {"x.jsonl": LINES, "x.csv": "text\nOù 你好\n", "x.yaml": "- text: Où 你好\n"}
    files["x.txt"] = "Où 你好\n"
    expected = [[meaning(r.value) for r in read(tmp_path, text, n)] for n, text in files.items()]
    script = """
import locale, pathlib, sys
from tests.data.rows import meaning, read
assert sys.platform != "linux" or "utf" not in locale.getpreferredencoding().lower()
folder = pathlib.Path(sys.argv[1])
print(ascii([[meaning(r.value) for r in read(folder, None, name)] for name in sys.argv[2:]]))
"""
    found = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path, *files],
        env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
        cwd=Path(__file__).parents[3],
        text=True,
    )
    assert found.strip() == ascii(expected)


@pytest.mark.parametrize("name", ["x.csv", "x.json", "x.jsonl", "x.yaml"])
def test_an_empty_file_of_rows_has_no_records(tmp_path, name):
    assert read(tmp_path, "", name) == []


def test_a_new_file_format_takes_one_line_in_the_table(tmp_path, monkeypatch):
    def read_shouts(file, hints):
        return records.numbered({"text": line.strip()} for _, line in file.lines())

    monkeypatch.setattr(documents, "read_shouts", read_shouts, raising=False)
    shouts = readers.FileFormat("documents:read_shouts", (".shout",), (b"AHOY",))
    monkeypatch.setitem(readers.FORMATS, "shouts", shouts)
    found = read(tmp_path, "AHOY\nFERRY\n", "x.shout")
    assert [meaning(record.value) for record in found] == ["AHOY", "FERRY"]
