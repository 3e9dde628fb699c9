"""A row that is cut down to its `prompt_fields` gives the prompt that training gave."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunesmith.config import DataOptions
from tunesmith.data.formats import prompts
from tunesmith.data.formats.fields import key_of
from tunesmith.data.formats.preferences import JudgedRows
from tunesmith.data.formats.rows import RowFormats

TOOLS = [{"name": "tide", "parameters": {}}]


def turns(*texts, system=None):
    chat = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + chat


def layouts(q, a, c):
    """Each layout of a question, an answer and a third text: options, prompt fields, the rest."""
    pair, human = {"chosen": a, "rejected": f"not {a}"}, f"\n\nHuman: {q}\n\nAssistant: "
    nova = [
        {"content": [{"text": text}], "preferenceLabel": label}
        for text, label in ((a, "preferred"), (f"not {a}", "non-preferred"))
    ]
    outputs = {"preferred_output": turns(q, a)[1:], "non_preferred_output": turns(q, "no")[1:]}
    chats = {"chosen": turns(q, a, system=c), "rejected": turns(q, f"not {a}", system=c)}
    dpo, named = {"objective": "dpo"}, {"prompt_column": "Title,Body", "answer_column": "fix"}
    return [
        ({}, {"Question": q, "System Prompt": c, "tools": TOOLS}, {"answer": a}),
        ({}, {"context": [c, c], "question": q}, {"answer": a}),
        ({}, {"context": c, "question": q}, {"answers": {"text": [a]}}),
        ({}, {"instruction": q, "input": c, "history": [[c, a]]}, {"output": a}),
        ({}, {"passage": c, "question": q, "choices": [a, c]}, {"answer": "A"}),
        ({}, {"question": q, "options": {"text": [a, c], "label": ["1", "2"]}}, {"answer": 1}),
        ({}, {"question": q, "A": a, "B": c}, {"answer": "A", "paragraph": 3}),
        ({}, {"prompt": f"{q}\n\n###\n\n"}, {"completion": f" {a} END"}),
        (dpo, {"chosen": {"messages": turns(q, a)}}, {"rejected": {"messages": turns(q, "no")}}),
        ({}, {"input_text": q}, {"output_text": a}),
        ({}, {"human": q}, {"assistant": a}),
        ({}, {"review": q}, {"label": a}),
        ({}, {"messages": turns(c, a, q, a), "system": c}, {"prompt": c}),
        ({}, {"messages": turns(q)}, {"response": a}),
        ({}, {"dialog": [q, a]}, {}),
        ({}, {"text": human + a}, {}),
        ({}, {"conversation": {"messages": turns(q, a), "tools": TOOLS}}, {}),
        ({}, {"systemInstruction": {"parts": [{"text": c}]}, "contents": turns(q, a)}, {}),
        ({}, {"messages": turns(q, a), "toolConfig": {"tools": TOOLS}}, {}),
        (named, {"Title": q, "Body": [c, a]}, {"fix": a, "context": c}),
        (named, {"Title": q, "Body": ""}, {"fix": a}),
        ({"answer_column": "log"}, {"log": turns(q, a)}, {}),
        ({"objective": "kto"}, {"prompt": q}, {"completion": a, "label": False}),
        ({"objective": "grpo"}, {"problem": q, "system": c}, {"answer": a}),
        (dpo, {"prompt": q, "system": c}, pair),
        (dpo, {"prompt": q}, {"chosen": turns(q, a), "rejected": turns(q, f"not {a}")}),
        (dpo, {"prompt": q, "chosen": chats["chosen"]}, {"rejected": chats["rejected"]}),
        (dpo, {"chosen": chats["chosen"]}, {"rejected": chats["rejected"]}),
        (dpo, {"chosen": human + a}, {"rejected": f"{human}not {a}"}),
        (dpo, {"chosen": f"{q} yes", "rejected": f"{q} no"}, {}),
        (dpo, {"input": {"messages": turns(q), "tools": TOOLS}}, outputs),
        (dpo, {"messages": turns(q, a)}, {"rejected_response": f"not {a}"}),
        (dpo, {"messages": [*turns(q), {"role": "assistant", "candidates": nova}]}, {}),
    ]


def as_trained(row, options):
    """The chat that training reads from a row, and its notes."""
    if options.objective == "grpo":
        _, prompt, notes = prompts.read_prompt(row, options, RowFormats(options))
        return prompt.chat, notes
    if options.objective == "auto":
        _, (chat,), notes, *_ = RowFormats(options).read(row)
    else:
        _, judged, notes = JudgedRows(options).read(row)
        chat = judged.chosen or judged.rejected
    asked = tuple(replace(turn, is_answer=False) for turn in chat.messages[:-1])
    return replace(chat, messages=asked), notes


texts = st.text("abé中?1 ", min_size=1, max_size=8).map(lambda text: f"w{text}w")


@pytest.mark.parametrize("layout", range(len(layouts("q", "a", "c"))))
@settings(max_examples=5, derandomize=True, deadline=None)
@given(texts, texts, texts)
def test_a_row_cut_to_its_prompt_fields_gives_the_trained_prompt(layout, question, answer, other):
    given_options, asking, rest = layouts(question, answer, other)[layout]
    row = {"id": 7} | asking | rest
    chat, notes = as_trained(row, DataOptions.parse(given_options))
    assert set(notes.prompt_fields) == set(map(key_of, asking))

    options = DataOptions.parse({"prompt_column": given_options.get("prompt_column")})
    assert prompts.read_prompt(asking, options, RowFormats(options))[1].chat == chat


def test_a_dotted_path_is_a_prompt_field_under_its_whole_name():
    options = DataOptions.parse({"prompt_column": "ticket.body", "answer_column": "fix"})
    row = {"ticket": {"body": "It leaks."}, "fix": "Seal it."}
    chat, notes = as_trained(row, options)
    assert notes.prompt_fields == ["ticket.body"]
    for cut in ({"ticket.body": "It leaks."}, {"ticket": row["ticket"]}):
        assert prompts.read_prompt(cut, options, RowFormats(options))[1].chat == chat
