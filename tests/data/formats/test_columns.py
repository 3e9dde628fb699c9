"""Naming columns, and the columns that are suggested for a file in no known format."""

import pytest
from transformers import AutoTokenizer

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
        lambda w: {"prompt": f"About {w}", "entry_point": f"f_{w}", "canonical_solution": w},
        lambda w: {"Post": f"About {w}", "Label": len(w), "its_label": w},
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


def suggested(llama, rows):
    """What the first row means, once the flags that its refusal suggests are given."""
    remedy = refusal(tunesmith.inspect, llama, rows).remedy
    return meaning(rows[0], **flags_in(remedy, "prompt_column", "answer_column"))


def test_the_working_is_never_suggested_as_part_of_the_prompt(llama):
    rows = [{"context": f"{w}?", "chain_of_thought": f"So {w}", "answer": w} for w in WORDS]
    assert suggested(llama, rows) == [("u", "sea?"), ("a*", "sea")]


def test_answers_in_json_are_suggested_whole(llama):
    rows = [
        {"Message": f"Where is {word}?", "Answer": f'{{"n": {len(word)}}}'}
        for word in ("it", "she")
    ]
    assert suggested(llama, rows) == [("u", "Where is it?"), ("a*", '{"n": 2}')]


def test_choices_are_suggested_for_the_prompt_and_never_as_the_answer(llama):
    rows = [{"stem": f"{w}?", "choices": [f"no {w}", w], "gold": 1} for w in WORDS]
    remedy = refusal(tunesmith.inspect, llama, rows).remedy
    assert ("--answer-column" in remedy, "map_record" in remedy) == (False, True)
    rows = [row | {"target": row["choices"][1]} for row in rows]
    assert suggested(llama, rows) == [("u", "sea?\n\nno sea\nsea"), ("a*", "sea")]


@pytest.mark.parametrize(
    ("value", "text"), [(["a", 2], "a\n2"), ([{"title": "é"}], '[{"title": "é"}]')]
)
def test_a_dropped_list_can_be_named_as_part_of_the_prompt(value, text):
    row = {"question": "Q", "sources": value, "answer": "A"}
    assert meaning(row, prompt_column="question,sources")[0] == ("u", f"Q\n\n{text}")


def test_a_table_with_no_header_is_told_to_add_one(llama, tmp_path):
    lines = "".join(f"Which way does the ferry go when it sees the {w}?,{w}\n" for w in WORDS)
    (path := tmp_path / "faq.csv").write_text(lines)
    header = refusal(tunesmith.inspect, llama, path).remedy.split("`")[1]
    path.write_text(f"{header}\n{lines}")
    assert trained(tunesmith.inspect(llama, path)) == [f"{word}$" for word in WORDS]


def test_a_lone_column_is_suggested_as_documents_whatever_its_name(llama):
    rows = [{"response": f"the {word}"} for word in WORDS]
    flags = flags_in(refusal(tunesmith.inspect, llama, rows).remedy, "text_column")
    assert tunesmith.inspect(llama, rows, **flags).used == 3


def test_token_ids_are_refused_as_such_and_can_be_decoded(llama):
    tokenizer = AutoTokenizer.from_pretrained(llama)
    rows = [dict(tokenizer("the sea", add_special_tokens=False))]
    assert "token ids" in refusal(tunesmith.inspect, llama, rows).remedy
    found = tunesmith.inspect(
        llama, rows, map_record=lambda row: {"text": tokenizer.decode(row["input_ids"])}
    )
    assert found.examples == tunesmith.inspect(llama, [{"text": "the sea"}]).examples


def test_a_column_whose_name_has_a_dot_beats_the_path():
    row = {"question": "Q", "a.b": "flat", "a": {"b": "nested"}}
    assert meaning(row, answer_column="a.b")[1] == ("a*", "flat")


def test_columns_that_never_vary_are_a_warning(llama):
    rows = [{"source": "harbour", "topic": "sums", "body": word} for word in WORDS]
    found = tunesmith.inspect(llama, rows, prompt_column="source", answer_column="topic")
    assert "Nearly all examples are the same" in found.warnings[-1]
    found = tunesmith.inspect(llama, rows, prompt_column="body", answer_column="topic")
    assert "every answer is the same" in found.warnings[0]
