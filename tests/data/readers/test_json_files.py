"""JSON as libraries write it comes back the same, and damaged JSON never gives other rows."""

import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tunesmith
from tests.data.remedies import trained
from tests.data.rows import read
from tunesmith.data.readers.records import Unreadable
from tunesmith.errors import DataError

TEXT = st.text() | st.text('a"\\\n{}[],: #/`\u2028', min_size=1)
ROWS = st.lists(st.fixed_dictionaries({"question": TEXT, "answer": TEXT}), min_size=1, max_size=5)
LAYOUTS = {
    "lines": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
    "array": json.dumps,
    "indented": lambda rows: json.dumps(rows, indent=2),
    "wrapped": lambda rows: json.dumps({"data": rows}, indent=1),
    "twice": lambda rows: "".join(json.dumps(json.dumps(row)) + "\n" for row in rows),
}


def values(tmp_path_factory, text):
    return [record.value for record in read(tmp_path_factory.mktemp("json"), text, "data.json")]


@given(ROWS, st.sampled_from(list(LAYOUTS)))
def test_what_the_json_module_writes_comes_back(tmp_path_factory, rows, layout):
    assert values(tmp_path_factory, LAYOUTS[layout](rows)) == rows


@given(ROWS, st.sampled_from(["lines", "records", "columns", "index", "split", "table"]))
def test_what_pandas_writes_comes_back(tmp_path_factory, rows, orient):
    options = {"orient": "records", "lines": True} if orient == "lines" else {"orient": orient}
    found = values(tmp_path_factory, pd.DataFrame(rows).to_json(**options))
    assert [{key: row[key] for key in ("question", "answer")} for row in found] == rows


@given(ROWS, st.sampled_from(list(LAYOUTS)), st.data())
def test_a_file_that_is_cut_short_gives_its_whole_rows_or_a_report(
    tmp_path_factory, rows, layout, data
):
    text = LAYOUTS[layout](rows).rstrip()
    cut = text[: data.draw(st.integers(15, len(text) - 1))]
    try:
        found = values(tmp_path_factory, cut)
    except DataError:
        return
    whole = [value for value in found if not isinstance(value, Unreadable)]
    assert whole == rows[: len(whole)]
    assert len(whole) < len(found) or "\n" in (cut[-1], text[len(cut)]), "the cut is reported"


@given(ROWS, st.sampled_from(["lines", "array", "indented", "wrapped"]), st.data())
def test_a_lost_bracket_quote_or_comma_gives_the_right_rows_or_a_report(
    tmp_path_factory, rows, layout, data
):
    rows = [{key: f"{key} {n}" for key in row} for n, row in enumerate(rows)]
    text = LAYOUTS[layout](rows)
    place = data.draw(st.sampled_from([n for n, sign in enumerate(text) if sign in '{}[]",:']))
    try:
        found = values(tmp_path_factory, text[:place] + text[place + 1 :])
    except DataError:
        return
    whole = [value for value in found if not isinstance(value, Unreadable)]
    assert whole == [row for row in rows if row in whole]
    assert len(whole) == len(rows) or len(whole) < len(found)


@pytest.mark.parametrize("wrap", ["{}\n{}\n", "[{},\n {}]", '{{"data": [{}, {}]}}'])
def test_a_repeated_key_is_reported_and_loses_no_pair_in_silence(llama, tmp_path, wrap):
    twice = '{"question": "a", "answer": "A", "question": "b", "answer": "B"}'
    (path := tmp_path / "a.json").write_text(wrap.format(twice, '{"question": "c", "answer": "C"}'))
    found = tunesmith.inspect(llama, path)
    assert trained(found) == ["C$"]
    assert [(one.row, "stands twice" in one.reason) for one in found.skipped] == [(1, True)]


def test_a_hash_that_cuts_a_yaml_answer_is_refused_and_the_remedy_works(llama, tmp_path):
    (path := tmp_path / "a.yaml").write_text("- question: Where?\n  answer: Pier #4\n")
    with pytest.raises(DataError, match="line 2"):
        tunesmith.inspect(llama, path)
    path.write_text('- question: Where?\n  answer: "Pier #4"  # checked\n')
    found = tunesmith.inspect(llama, path)
    assert (trained(found), found.warnings) == (["Pier #4$"], [])
