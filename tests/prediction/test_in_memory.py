"""With no `output`, `predict` returns its data with the predictions."""

import datetime
import json

import datasets
import pandas as pd
import pyarrow as pa
import pytest

import tunesmith
from tests import tiny

TEXTS = ["the sea", "a song", "moon"]
LABELS = {"labels": ["sea", "song"]}
EXACT = {"precision": "fp32", "device": "cpu"}


@pytest.fixture(scope="module")
def model(llama):
    return tunesmith.load(llama, **EXACT)


@pytest.fixture(scope="module")
def written(model, tmp_path_factory):
    """The rows of the file that `predict` writes for TEXTS."""
    output = tmp_path_factory.mktemp("written") / "out.json"
    model.predict([{"text": text} for text in TEXTS], output, **LABELS)
    return json.loads(output.read_text())


def test_a_data_frame_keeps_its_index_columns_and_dtypes(llama, written, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    columns = {
        "text": TEXTS,
        "kind": pd.Categorical(["a", "b", "a"]),
        7: pd.array([1, None, 3], "Int8"),
        "seen": pd.date_range("2026-01-01", periods=3, tz="UTC"),
    }
    frame = pd.DataFrame(columns, index=pd.Index([5, 5, 2], name="ticket"))
    before = frame.copy()
    found = tunesmith.predict(llama, frame, **LABELS, **EXACT)
    pd.testing.assert_frame_equal(frame, before)
    added = ["prediction", "prediction_probability"]
    pd.testing.assert_frame_equal(found.drop(columns=added), before)
    assert found[["text", *added]].to_dict("records") == written
    assert not list(tmp_path.iterdir())


def test_a_row_of_a_frame_that_fails_keeps_its_place(model, written):
    found = model.predict(pd.DataFrame({"text": [TEXTS[0], None, *TEXTS[1:]]}), **LABELS)
    assert found["prediction"].isna().tolist() == [False, True, False, False]
    assert found["prediction"].dropna().tolist() == [row["prediction"] for row in written]
    assert "row 2" in found["prediction_error"][1]


@pytest.mark.parametrize("make", [datasets.Dataset.from_dict, pa.table], ids=["dataset", "arrow"])
def test_a_dataset_or_a_table_keeps_its_type(model, written, make):
    data = make({"text": TEXTS})
    found = model.predict(data, **LABELS)
    assert (type(found), data.column_names) == (type(data), ["text"])
    assert (found.to_pylist() if make is pa.table else found.to_list()) == written


def test_records_come_back_with_their_own_values(model, written):
    extra = {"day": datetime.date(2026, 3, 4), "raw": b"\0"}
    records = [{"text": text, **extra} for text in TEXTS]
    assert model.predict(records, **LABELS) == [row | extra for row in written]
    assert "prediction" not in records[0]


def test_a_file_or_an_iterator_gives_records(model, written, tmp_path):
    file = tiny.write_rows(tmp_path / "in.jsonl", [{"text": text, "n": [4.5]} for text in TEXTS])
    assert model.predict(file, **LABELS) == [row | {"n": [4.5]} for row in written]
    assert model.predict(({"text": text} for text in TEXTS), **LABELS) == written
    assert list(tmp_path.iterdir()) == [file]
