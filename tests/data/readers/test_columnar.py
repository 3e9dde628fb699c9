import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.rows import meaning, read
from tunesmith.data.formats.content import BrokenRowError
from tunesmith.data.readers import records
from tunesmith.data.readers.columnar import rows_in
from tunesmith.data.readers.records import Unreadable
from tunesmith.errors import DataError

turns = st.lists(st.fixed_dictionaries({"role": st.text(), "content": st.text()}), max_size=3)
row = st.fixed_dictionaries({"text": st.text(), "id": st.integers(0, 2**62), "messages": turns})


@settings(max_examples=30)
@given(st.lists(row, min_size=1, max_size=5), st.integers(1, 5))
def test_what_pandas_writes_comes_back(tmp_path_factory, rows, group):
    folder = tmp_path_factory.mktemp("columns")
    pd.DataFrame(rows).to_parquet(folder / "x.parquet", row_group_size=group)
    pd.DataFrame(rows).to_feather(folder / "x.feather")
    for name in ("x.parquet", "x.feather"):
        assert [record.value for record in read(folder, None, name)] == rows


@pytest.mark.parametrize("write", [pa.parquet.write_table, pa.feather.write_feather])
def test_a_column_does_not_hide_another_of_its_name(tmp_path, write):
    write(pa.table([["Q"], ["A"], ["B"]], ["question", "answer", "answer"]), tmp_path / "x")
    with pytest.raises(BrokenRowError, match="two fields are named `answer`"):
        meaning(read(tmp_path, None, "x")[0].value)


def test_a_parquet_page_that_fails_its_checksum_is_refused(tmp_path):
    path, table = tmp_path / "x.parquet", pa.table({"text": ["The ferry leaves at six"]})
    pa.parquet.write_table(table, path, compression="none", write_page_checksum=True)
    assert [record.value for record in read(tmp_path, None, path.name)] == table.to_pylist()
    with pytest.raises(DataError, match="damaged"):
        read(tmp_path, path.read_bytes().replace(b"six", b"ten"), path.name)


LONG = "x" * 500
COLUMNS = {
    "text": pa.array(["a", LONG, None]),
    "view": pa.array(["a", LONG, None], pa.string_view()),
    "dictionary": pa.array(["a", LONG, None]).dictionary_encode(),
    "list": pa.array([[1], [0] * 101, None]),
    "struct": pa.array([{"a": ["b"]}, {"a": [LONG]}, None]),
    "map": pa.array([{"a": "b"}, {"a": LONG}, None], pa.map_(pa.string(), pa.string())),
    "json": pa.array(["1", f'["{LONG}"]', None], pa.json_()),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_row_past_a_limit_costs_only_itself(monkeypatch, kind):
    monkeypatch.setattr(records, "MAX_CHARACTERS", 100)
    monkeypatch.setattr(records, "MAX_VALUES", 100)
    found = records.numbered(rows_in([pa.record_batch({"x": COLUMNS[kind]})]))
    assert [type(row.value) for row in found] == [dict, Unreadable, dict]
