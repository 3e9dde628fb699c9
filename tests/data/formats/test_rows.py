import json
import re
import shlex
from pathlib import Path

import pytest

import tunesmith
from tests.data.rows import contents, meaning, read, turn
from tunesmith.data.formats import catalog
from tunesmith.data.formats.content import BrokenRowError, Call, Message, SkippedRowError
from tunesmith.errors import DataError

PAIR = [("u", "Q"), ("a*", "A")]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "T"}, "T"),
        ("T", "T"),
        ([turn("user", "Q"), turn("assistant", "A")], PAIR),
        (
            {"conversations": [{"from": " Human", "value": "Q"}, {"From": "GPT", "value": "A"}]},
            PAIR,
        ),
        ({"messages": json.dumps([turn("user", "Q"), turn("assistant", "A")])}, PAIR),
        ({"messages": repr([turn("user", "Q"), turn("assistant", "A")])}, PAIR),
        ({"prompt": "Q", "messages": [turn("user", "Q"), turn("assistant", "A")]}, PAIR),
        ({"input": "Q", "output": "A"}, PAIR),
        ({"question": "Q", "context": ["B", "C"], "answer": "A"}, [("u", "B\n\nC\n\nQ"), PAIR[1]]),
        ({"instruction": "Q", "output": "A", "history": '[["Q", "A"]]'}, PAIR * 2),
        (
            {
                "prompt": json.dumps([turn("user", "Q")]),
                "completion": json.dumps([turn("gpt", "A")]),
            },
            PAIR,
        ),
        ({"System Prompt": "S", "question": "Q", "response": "A"}, [("s", "S"), *PAIR]),
        ({"instruction": "Q", "context": "C", "response": "A"}, [("u", "C\n\nQ"), ("a*", "A")]),
        ({"instruction": "Q", "output": "A", "history": [["Q", "A"]]}, PAIR * 2),
        ({"instruction": "Q", "instances": [{"input": "", "output": "A"}]}, PAIR),
        ({"question": "Q", "answer": "A", "id": [{}]}, PAIR),
        ({" Question": "Q", "ANSWER ": "A"}, PAIR),
        ({"prompt": "Q", "completion": "A"}, PAIR),
        ({"prompt": [turn("user", "Q")], "completion": [turn("assistant", "A")]}, PAIR),
        ({"prompt": [turn("user", "Q")], "completion": "A"}, PAIR),
        ({"instruction": "Q", "input": "", "output": "A", "text": "rendered"}, PAIR),
        ({"instruction": "Q", "input": "I", "output": 4}, [("u", "Q\n\nI"), ("a*", "4")]),
        ({"system": "S", "user": "Q", "assistant": "A"}, [("s", "S"), *PAIR]),
        ({"system": None, "user": "Q", "assistant": "A", "messages": None}, PAIR),
        ({"messages": [turn("Human", [{"type": "text", "text": "Q"}]), turn("gpt", "A")]}, PAIR),
        (
            {"messages": [turn("assistant", "Hi"), turn("user", "Q"), turn("assistant", "A")]},
            [("a", "Hi"), *PAIR],
        ),
        (
            {
                "prompt": [turn("user", "1"), turn("assistant", "2"), turn("user", "Q")],
                "completion": "A",
            },
            [("u", "1"), ("a", "2"), *PAIR],
        ),
        (
            {
                "messages": [
                    turn("user", "1"),
                    turn("assistant", "2", weight=0),
                    turn("user", "Q"),
                    turn("assistant", "A"),
                ]
            },
            [("u", "1"), ("a", "2"), *PAIR],
        ),
    ],
)
def test_each_shape_is_recognised(record, expected):
    assert meaning(record) == expected


def test_a_new_shape_is_one_function_and_one_entry(monkeypatch):
    def flashcard(keys, fields, notes):
        front, back = fields["flashcard"].split("|")
        return [[Message("user", front), Message("assistant", back, is_answer=True)]]

    entry = catalog.RowFormat(("flashcard",), flashcard)
    monkeypatch.setattr(catalog, "OTHERS", [entry, *catalog.OTHERS])
    assert meaning({"flashcard": "Q|A", "system": "S"}) == [("s", "S"), *PAIR]
    with pytest.raises(BrokenRowError, match="needs an image"):
        meaning({"flashcard": "Q|A", "image": "front.png"})


def test_numbers_keep_their_spelling(tmp_path):
    (record,) = read(tmp_path, '{"question": 7, "answer": 4.50}')
    assert meaning(record.value) == [("u", "7"), ("a*", "4.50")]


@pytest.mark.parametrize(
    ("record", "kind", "reason"),
    [
        ({"frage": "Q"}, BrokenRowError, "among its columns: frage"),
        ([1], BrokenRowError, "it is a list"),
        ({"question": "Q", "answer": {"a": 1}}, BrokenRowError, "`answer` is an object"),
        ({"question": "Q", "answer": "\ud83d"}, BrokenRowError, "surrogate"),
        ({"messages": [turn("narrator", "x")]}, BrokenRowError, "narrator"),
        ({"messages": "hello"}, BrokenRowError, "`messages` is not valid JSON"),
        ({"messages": {"a": 1}}, BrokenRowError, "not a list"),
        ({"question": "Q", "answer": ["A", "B"]}, BrokenRowError, "`answer` is a list"),
        ({"question": "Q", "answer": "A", "Answer": "B"}, BrokenRowError, "two fields"),
        ({"question": "Q", "answer": "A", "response": "B"}, BrokenRowError, "both question/answer"),
        ({"question": "Q", "answer": "<think>so"}, BrokenRowError, "never closes"),
        ({"question": [{"type": "image"}], "answer": "A"}, BrokenRowError, "needs an image"),
        ({"question": [{"type": "audio"}], "answer": "A"}, BrokenRowError, "audio"),
        ({"messages": [turn("user", "Q"), turn("tool", "R")]}, SkippedRowError, "no answer"),
        (
            {"messages": [turn("user", "Q"), turn("tool", "R"), turn("assistant", "A")]},
            BrokenRowError,
            "turn 2 is a tool's reply that does not follow a call",
        ),
        (
            {"question": "Q", "answer": "", "tool_calls": [{"name": "f", "arguments": "{city"}]},
            BrokenRowError,
            r"`tool_calls\[0\].arguments` is not valid JSON",
        ),
        ({"question": "Q", "answer": "", "text": "Q: "}, SkippedRowError, "the answer is empty"),
        ({"question": "Q", "answer": None}, SkippedRowError, "the answer is empty"),
        ({"question": "Q", "answer": float("nan")}, SkippedRowError, "the answer is empty"),
        ({"messages": [turn("system", "S"), turn("assistant", "A")]}, SkippedRowError, "no answer"),
    ],
)
def test_a_bad_row_has_a_reason(record, kind, reason):
    with pytest.raises(SkippedRowError, match=reason) as caught:
        meaning(record)
    assert isinstance(caught.value, BrokenRowError) == (kind is BrokenRowError)


def test_each_instance_is_an_example_of_the_same_row(llama):
    instances = [{"input": text, "output": text.upper()} for text in "ab"]
    found = tunesmith.inspect(llama, [{"instruction": "Shout.", "instances": instances}])
    assert (found.read, found.used, [example.row for example in found.examples]) == (1, 1, [1, 1])
    assert "Shout.\n\nb<|im_end|>" in "".join(found.examples[1].pieces)


@pytest.mark.parametrize(
    "answer",
    [
        turn("assistant", "<think>add them</think>4"),
        turn("assistant", "\n<think>\nadd them\n</think>\n\n4"),
        turn("assistant", "add them</think>4"),
        turn("assistant", "4\n</think>", reasoning="add them"),
        turn("assistant", "4", reasoning_content="add them"),
        turn("assistant", "4", thinking="<think>add them</think>"),
        turn("assistant", "<think>add them</think>4", reasoning="add them"),
        turn("assistant", [{"type": "reasoning", "value": "add them"}, {"text": "4"}]),
        turn("assistant", [{"type": "thinking", "thinking": "add them"}, {"text": 4}]),
    ],
)
def test_reasoning_in_any_form_is_the_same_turn(answer):
    expected = contents({"question": "2+2", "reasoning": "add them", "answer": "4"})
    assert contents([turn("user", "2+2"), answer]) == expected
    assert (expected[0].messages[1].reasoning, expected[0].messages[1].content) == ("add them", "4")


def test_an_answer_that_only_speaks_of_the_tags_is_text():
    answer = "Put it between <think> and </think>."
    assert meaning({"question": "Q", "answer": answer})[1] == ("a*", answer)


ARGUMENTS = {"city": "Oslo", "days": 2, "depth": 1.5, "unit": None}
PROPERTIES = {"city": {"type": "string"}, "unit": {"type": "string", "default": None}}
TOOL = {"name": "weather", "parameters": {"type": "object", "properties": PROPERTIES}}
CALL = {"name": "weather", "arguments": ARGUMENTS}
QUOTED = CALL | {"arguments": json.dumps(ARGUMENTS)}
REPLY = turn("tool", '{"rain": true}')


@pytest.mark.parametrize(
    ("tools", "call", "reply"),
    [
        ([{"type": "function", "function": TOOL}], {"tool_calls": [{"function": CALL}]}, REPLY),
        ([{"name": "weather", "input_schema": TOOL["parameters"]}], {"tool_calls": [CALL]}, REPLY),
        ([TOOL], {"content": None, "tool_calls": [{"function": QUOTED}]}, REPLY),
        (json.dumps([TOOL]), {"function_call": QUOTED}, turn("function", {"rain": True})),
        ([TOOL], {"role": "function_call", "content": json.dumps(CALL)}, REPLY),
        ([TOOL], {"content": [{"type": "tool_call", "value": json.dumps(CALL)}]}, REPLY),
        (
            [TOOL],
            {"content": [{"type": "tool_use", "name": "weather", "input": ARGUMENTS}]},
            turn("user", [{"type": "tool_result", "content": REPLY["content"]}]),
        ),
        (  # as column storage leaves them
            [TOOL | {"parameters": {"type": "object", "properties": PROPERTIES | {"b": None}}}],
            {"tool_calls": [CALL | {"arguments": ARGUMENTS | {"b": None}}], "reasoning": None},
            REPLY | {"tool_calls": None},
        ),
    ],
)
def test_tools_in_any_form_are_the_same_chat(tmp_path, tools, call, reply):
    turns = [turn("user", "Q"), {"role": "assistant"} | call, reply, turn("assistant", "A")]
    (record,) = read(tmp_path, json.dumps({"tools": tools, "messages": turns}))
    (chat,) = contents(record.value)
    assert chat.tools == ({"type": "function", "function": TOOL},)
    assert chat.messages[1].calls == (chat.messages[2].replies_to,) == (Call(**CALL),)
    assert [m.content for m in chat.messages] == ["Q", "", '{"rain": true}', "A"]
    assert [m.is_answer for m in chat.messages] == [False, True, False, True]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"prompt_column": "Die Frage", "answer_column": "antwort"}, [("u", "F"), ("a*", "W")]),
        ({"answer_column": "Antwort"}, [("u", "Q"), ("a*", "W")]),
        ({"prompt_column": "Die Frage, question"}, [("u", "F\n\nQ"), ("a*", "A")]),
        ({"text_column": "Antwort"}, "W"),
        ({"system": "S"}, [("s", "S"), *PAIR]),
    ],
)
def test_flags_name_the_columns(options, expected):
    record = {"question": "Q", "answer": "A", "Die Frage": "F", "Antwort": "W"}
    assert meaning(record, **options) == expected


def test_a_field_that_cannot_be_carried_is_listed_and_no_other_answer_is_read(llama, told):
    rows = [{"question": "Q", "fr": "F", "context": {"id": 1}}, {"question": "Q", "answer": "A"}]
    tunesmith.inspect(llama, rows, answer_column="fr")
    assert "fields not used: context" in told.text
    assert "row 2: it has no `fr`" in told.text


def test_reasoning_beside_messages_or_a_call_is_kept():
    pair = {"prompt": "Q", "completion": [turn("assistant", "A")], "reasoning": "R"}
    chat = [
        turn("user", "Q"),
        turn("gpt", "A"),
        turn("function_call", '<think>R</think>{"name": "f"}'),
    ]
    assert [contents(row)[0].messages[1].reasoning for row in (pair, chat)] == ["R", "R"]


def test_a_row_s_own_system_prompt_beats_the_flag():
    assert meaning({"system": "own", "user": "Q", "assistant": "A"}, system="S")[0] == ("s", "own")


def test_unknown_columns_are_listed_with_flags_that_work(llama, tmp_path):
    (path := tmp_path / "faq.csv").write_text("id;Die Frage;Antwort\n1;Wer?;Ich\n")
    with pytest.raises(DataError, match=r"faq.csv: .* columns: id, Die Frage, Antwort.") as caught:
        tunesmith.inspect(llama, path)
    words = shlex.split(caught.value.remedy.split(", ")[1])
    assert words[1::2] == ["--prompt-column", "--answer-column"]
    found = tunesmith.inspect(llama, path, prompt_column=words[2], answer_column=words[4])
    assert (
        found.examples[0].ids
        == tunesmith.inspect(llama, [{"user": "Wer?", "assistant": "Ich"}]).examples[0].ids
    )


def test_a_misspelt_column_is_an_error_even_beside_a_known_shape(llama):
    with pytest.raises(DataError, match=r"it has no `lnog`\n.*question, answer, long"):
        tunesmith.inspect(
            llama, [{"question": "Q", "answer": "A", "long": "L"}], answer_column="lnog"
        )


def test_each_example_in_the_docs_is_read(llama, tmp_path):
    page = (Path(__file__).parents[3] / "docs/reference/formats.md").read_text("utf-8")
    blocks = re.findall(r"```(json|csv|yaml)\n(.*?)```", page, re.DOTALL)
    assert len(blocks) == 18
    for kind, text in blocks:
        (path := tmp_path / f"example.{kind}").write_text(text)
        found = tunesmith.inspect(llama, path, chat_template="builtin", max_length=256)
        assert (found.used, len(text.splitlines())) == (found.read, 3), text


@pytest.mark.parametrize(
    "choices",
    [
        {"choices": ["trout", "whale"]},
        {"choices": "['trout', 'whale']"},
        {"options": ["A. trout", "B. whale"]},
        {"options": {"A": "trout", "B": "whale"}},
        {"choices": {"text": ["trout", "whale"], "label": ["A", "B"]}},
        {"choices": [{"label": "A", "text": "trout"}, {"label": "B", "text": "whale"}]},
    ],
)
def test_a_passage_precedes_the_question_and_its_choices_follow(choices):
    row = {"answer": "B", **choices, "question": "Which?", "passage": "Whales nurse."}
    assert meaning(row) == [("u", "Whales nurse.\n\nWhich?\n\nA. trout\nB. whale"), ("a*", "B")]


def test_the_separator_and_stop_sequence_of_a_completion_model_are_removed():
    row = {"prompt": "Where?\n\n###\n\n", "completion": " At the quay. END"}
    assert meaning(row) == [("u", "Where?"), ("a*", "At the quay.")]
    assert meaning({"prompt": "Last words?", "completion": "THE END"})[1] == ("a*", "THE END")


@pytest.mark.parametrize(
    "review", [{"answer": "reject"}, {"status": "Ignored"}, {"correct": False}]
)
def test_a_label_that_its_reviewer_turned_down_is_left_out(review):
    with pytest.raises(SkippedRowError, match="not to be trained"):
        meaning({"text": "T", "label": "urgent"} | review)
    assert meaning({"text": "T", "label": "urgent", "answer": "accept"})[1] == ("a*", "urgent")


def chat_with_replies(ids):
    calls = [{"id": id_, "name": "tide", "arguments": {"port": id_}} for id_ in "abc"]
    replies = [turn("tool", f"of {id_}", tool_call_id=id_) for id_ in ids]
    asked = [turn("user", "Q"), turn("assistant", "", tool_calls=calls)]
    return {"messages": [*asked, *replies, turn("assistant", "A")]}


@pytest.mark.parametrize("ids", ["abc", "cab", "cba", "baac"])
def test_tool_replies_are_put_in_the_order_of_their_calls(ids):
    assert meaning(chat_with_replies(ids))[2:-1] == [("t", f"of {id_}") for id_ in sorted(ids)]


@pytest.mark.parametrize("ids", ["bc", "abx"])
def test_a_reply_that_would_pass_for_another_calls_breaks_the_row(ids):
    with pytest.raises(BrokenRowError):
        meaning(chat_with_replies(ids))


def test_a_box_placeholder_is_never_trained():
    turns = [turn("user", "Find the <ref-object>."), turn("assistant", "<bbox>")]
    with pytest.raises(BrokenRowError, match="placeholders"):
        meaning({"messages": turns, "objects": {"ref": ["buoy"]}}, answer_column="messages")
