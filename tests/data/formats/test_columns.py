"""Naming columns, and the columns that are suggested for a file in no known format."""

import pytest

import tunesmith
from tests.data.remedies import flags_in, refusal, trained
from tests.data.rows import meaning, turn

WORDS = ["sea", "moon", "river"]


@pytest.mark.parametrize(
    "row_of",
    [
        lambda w: {"source": "a", "topic": "b", "prompt": [turn("user", w)], "x": {"answer": w}},
        lambda w: {"Ticket ID": f"T-{w}", "queue": "same", "Body": f"About {w}", "Fix": w},
        lambda w: {"data": {"ask": f"About {w}", "said": [{"text": w}]}},
        lambda w: {"what's $ASKED; now": f"About {w}", "the `said` (one)": w},
    ],
)
def test_the_suggested_flags_can_be_pasted_and_train_the_varied_text(llama, row_of):
    rows = list(map(row_of, WORDS))
    remedy = refusal(tunesmith.inspect, llama, rows).remedy
    found = tunesmith.inspect(llama, rows, **flags_in(remedy, "prompt_column", "answer_column"))
    assert trained(found) == [f"{word}$" for word in WORDS]
    assert "map_record" in remedy


def test_no_column_is_suggested_if_none_holds_varied_text(llama):
    rows = [{"id": f"row{n}", "port": "Oslo", "depth": n / 2} for n in range(9)]
    remedy = refusal(tunesmith.inspect, llama, rows).remedy
    assert remedy.startswith("No column holds text that varies")
    assert "--" not in remedy


def test_a_column_whose_name_has_a_dot_beats_the_path():
    row = {"question": "Q", "a.b": "flat", "a": {"b": "nested"}}
    assert meaning(row, answer_column="a.b")[1] == ("a*", "flat")


def test_columns_that_never_vary_are_a_warning(llama):
    rows = [{"source": "harbour", "topic": "sums", "body": word} for word in WORDS]
    found = tunesmith.inspect(llama, rows, prompt_column="source", answer_column="topic")
    assert "Nearly all examples are the same" in found.warnings[-1]
    found = tunesmith.inspect(llama, rows, prompt_column="body", answer_column="topic")
    assert "every answer is the same" in found.warnings[0]
