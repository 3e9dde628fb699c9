"""The fine-tuning files of vendors and of other trainers read as the same chats."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tunesmith
from tests.data.remedies import flags_in, refusal, trained
from tests.data.rows import contents, meaning, read, turn
from tunesmith.data.formats.content import SkippedRowError
from tunesmith.data.formats.fields import parse_repr

TURNS = [turn("user", "Q"), turn("assistant", "A")]
PAIR = [("u", "Q"), ("a*", "A")]
BLOCKS = [turn("user", [{"text": "Q"}]), turn("assistant", [{"text": "A"}])]
PARTS = [{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "A"}]}]

WITH_SYSTEM = {
    "openai": {"messages": [turn("developer", "S"), *TURNS], "parallel_tool_calls": False},
    "anthropic": {"system": [{"type": "text", "text": "S"}], "messages": TURNS},
    "anthropic_transcript": {"prompt": "S\n\nHuman: Q\n\nAssistant:", "completion": " A"},
    "bedrock": {"schemaVersion": "2024", "system": [{"text": "S"}], "messages": BLOCKS},
    "gemini": {"systemInstruction": {"parts": [{"text": "S"}]}, "contents": PARTS},
    "cohere": {"messages": [turn("System", "S"), turn("User", "Q"), turn("Chatbot", "A")]},
    "xtuner": {"conversation": [{"system": "S", "input": "Q", "output": "A"}]},
    "firefly": {"system": "S", "conversation": [{"human": "Q", "assistant": "A"}]},
    "nemo": {"system": "S", "mask": "User", "conversations": TURNS},
    "azure": {"conversation": {"messages": [turn("system", "S"), *TURNS]}},
    "pairs": {"system": "S", "conversations": [["Q", "A"]]},
    "roles_in_pairs": {"system": "S", "messages": [["user", "Q"], ["assistant", "A"]]},
}


@pytest.mark.parametrize("row", WITH_SYSTEM.values(), ids=WITH_SYSTEM)
def test_a_file_of_one_row_gives_the_same_tokens_in_each_format(llama, tmp_path, row):
    (path := tmp_path / "train.jsonl").write_text(json.dumps(row))
    found = tunesmith.inspect(llama, path)
    expected = tunesmith.inspect(llama, [{"messages": [turn("system", "S"), *TURNS]}])
    assert (found.examples[0].ids, trained(found)) == (expected.examples[0].ids, ["A$"])
    assert found.warnings == []


SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CITY, RAIN = {"city": "Oslo"}, {"rain": True}


def test_the_tools_of_gemini_and_bedrock_are_those_of_openai():
    call = {"function": {"name": "f", "arguments": json.dumps(CITY)}}
    calling = [turn("assistant", None, tool_calls=[call]), turn("tool", json.dumps(RAIN))]
    openai = {
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        "messages": [TURNS[0], *calling, TURNS[1]],
    }
    upper = {"type": "OBJECT", "properties": {"city": {"type": "STRING"}}}
    calling = [
        {"role": "model", "parts": [{"functionCall": {"name": "f", "args": CITY}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": RAIN}}]},
    ]
    gemini = {
        "tools": [{"functionDeclarations": [{"name": "f", "parameters": upper}]}],
        "contents": [PARTS[0], *calling, PARTS[1]],
    }
    calling = [
        turn("assistant", [{"toolUse": {"toolUseId": "", "name": "f", "input": CITY}}]),
        turn("user", [{"toolResult": {"toolUseId": "", "content": [{"json": RAIN}]}}]),
    ]
    bedrock = {
        "toolConfig": {"tools": [{"toolSpec": {"name": "f", "inputSchema": {"json": SCHEMA}}}]},
        "messages": [BLOCKS[0], *calling, BLOCKS[1]],
    }
    assert contents(gemini) == contents(bedrock) == contents(openai)


def test_squad_gives_the_same_examples_nested_and_flat(llama, tmp_path):
    asked = [("Where?", ["gate", "the gate"]), ("When?", ["six"]), ("Why?", [])]
    flat = [{"title": "T", "context": "C", "question": q, "answers": {"text": a}} for q, a in asked]
    qas = [{"question": q, "answers": [{"text": text} for text in a]} for q, a in asked]
    article = {"title": "T", "paragraphs": [{"context": "C", "qas": qas}]}
    (path := tmp_path / "dev.json").write_text(json.dumps({"version": "2", "data": [article]}))
    nested, flat = (tunesmith.inspect(llama, data) for data in (path, flat))
    assert [e.ids for e in nested.examples] == [e.ids for e in flat.examples]
    assert trained(nested) == ["gate$", "six$"]
    assert "C\n\nWhen?" in "".join(nested.examples[1].pieces)
    assert "no answer" in nested.warnings[0]
    assert "row 3: the question is unanswerable" in flat.warnings[0]


def test_segments_are_trained_as_they_are_labelled(llama):
    segments = [{"label": False, "text": "sea "}, {"label": True, "text": "moon"}]
    assert trained(tunesmith.inspect(llama, [{"segments": segments}])) == ["moon$"]


def test_documents_that_are_given_as_a_lone_turn_are_trained_as_documents(llama):
    expected = tunesmith.inspect(llama, [{"text": "the sea"}]).examples
    xtuner, swift = ([{"messages": [turn(role, "the sea")]}] for role in ("pretrain", "assistant"))
    assert tunesmith.inspect(llama, xtuner).examples == expected
    flags = flags_in(refusal(tunesmith.inspect, llama, swift).remedy, "text_column")
    assert tunesmith.inspect(llama, swift, **flags).examples == expected


def test_an_empty_turn_is_named_and_the_other_answers_are_trained(llama):
    empty = [turn("user", "Hi"), turn("assistant", "")]
    found = tunesmith.inspect(llama, [{"messages": empty + TURNS}])
    assert trained(found) == ["A$"]
    assert "row 1: turn 2 is empty" in found.warnings[0]
    with pytest.raises(SkippedRowError, match=r"the answer is empty \(turn 2\)"):
        meaning(empty * 2)


@pytest.mark.parametrize("kind", [list, np.array])  # an array is what `read_parquet` gives
def test_message_lists_that_pandas_wrote_into_a_csv_are_chats(tmp_path, kind):
    text = 'It\'s "six",\n[or] {seven}'
    turns = [*TURNS, turn("user", text), turn("assistant", text)]
    for row in ({"messages": turns}, {"prompt": turns[:-1], "completion": turns[-1:]}):
        frame = pd.DataFrame([{key: kind(value) for key, value in row.items()}])
        (record,) = read(tmp_path, frame.to_csv(), "chats.csv")
        assert contents(record.value) == contents(row)


def test_an_answer_that_is_itself_json_stays_text():
    answer = json.dumps([{"role": "captain", "content": "steers"}])
    assert meaning({"question": "Q", "answer": answer}) == [("u", "Q"), ("a*", answer)]


@given(st.lists(st.dictionaries(st.text(), st.none() | st.booleans() | st.integers() | st.text())))
def test_a_repr_is_read_back_as_it_was(value):
    assert parse_repr(repr(value)) == value


@pytest.mark.parametrize("text", ["[print('ran')]", "[{'a': 1} ... {'a': 2}]", "[" * 9999, "['a"])
def test_code_and_an_abridged_or_damaged_repr_are_not_read(text, capsys):
    assert (parse_repr(text), capsys.readouterr().out) == (None, "")
