"""The parser gives back what each template was given, however the reply is cut into pieces."""

import json
from functools import cache

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.data.chat.test_templates import ALL, MARKERS
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.dialect import THINKING
from tunesmith.data.chat.rendering import RenderError
from tunesmith.data.formats.content import Call, Conversation, Message

ASKED = Message("user", "What does <think> mean?")
STOPS = {  # as each family's generation_config.json has them
    "gptoss": ["<|return|>", "<|call|>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "glm": ["<|user|>", "<|observation|>"],
    "inkling": ["<|content_model_end_sampling|>"],
}
SCHEMAS = {
    "text": {"type": "string"},
    "note": {"type": ["string", "null"]},
    "boxes": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "rush": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    "share": {"type": "number"},
    "extras": {"type": "array", "items": {"type": "string"}},
    "deep": {"type": "object"},
}
TOOLS = tuple(
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Does it",
            "parameters": {"type": "object", "properties": SCHEMAS},
        },
    }
    for name in ("ship", "get_tide-2")
)
LOOKALIKES = ["02134", "7", "true", "False", "[1]", '{"a": 1}', "", " a ", "a\n b\n", "x, days: 9"]
TEXTS = st.sampled_from(LOOKALIKES) | st.text('ab ø\n{}[]<>:,="\\', max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | TEXTS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b_c"]), inner)
    ),
    max_leaves=5,
)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": TEXTS,
        "note": st.none() | TEXTS,
        "boxes": st.none() | st.integers(-99, 99),
        "rush": st.none() | st.booleans(),
        "share": st.sampled_from([0.5, -1e-07, 3]),
        "extras": st.lists(TEXTS, max_size=3),
        "deep": st.dictionaries(st.sampled_from(["a", "b_c"]), VALUES),
    },
)
CALLS = st.lists(st.builds(Call, st.sampled_from(["ship", "get_tide-2"]), ARGUMENTS), max_size=3)
WORDS = st.sampled_from(["Fine.", "1 < 2, to=be {x}", "Two\n\nlines [a]"])
THOUGHTS = st.sampled_from([None, "Hm.", "Use <tool_call>\nor not?"])


@pytest.fixture(scope="module")
def chat_with(tmp_path_factory):
    marks = sorted({mark for template in ALL.values() for mark in MARKERS.findall(template)})
    marks += ["[INST]", "[/INST]", "[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", '<|"|>']
    tokenizer = tiny.chat_of(
        tiny.save_tokenizer(tmp_path_factory.mktemp("m"), extra=marks)
    ).tokenizer

    @cache
    def chat(name):
        stops = next((stops for family, stops in STOPS.items() if name.startswith(family)), [])
        return ChatFormat(
            tokenizer, [tokenizer.control[stop] for stop in stops], ALL.get(name, name)
        )

    return chat


def written(chat, answer, tools=()):
    """The ids of an answer's prompt, and the text that is trained after it."""
    effort = {"reasoning_effort": "high"} if "[THINK]" in chat.source else {}
    conversation = Conversation((ASKED, answer), tools, THINKING | effort)
    own = chat.of_chat(conversation)
    prompt, ids = own.encode_answer(own.history(conversation))
    return prompt, chat.tokenizer.decode(ids[:-1])


def streamed(parser, pieces, prompt, tools):
    """The result of a stream, whose deltas must add up to it."""
    stream = parser.stream(prompt, tools)
    deltas = [stream.add(piece) for piece in pieces]
    last, parsed = stream.finish()
    content, reasoning = map("".join, zip(*deltas, last, strict=True))
    assert (content, reasoning) == (parsed.content, parsed.reasoning)
    return parsed


def as_json(calls):
    """Unlike `==`, this tells false from 0."""
    return json.dumps([[call.name, call.arguments] for call in calls], sort_keys=True)


@pytest.mark.parametrize("name", ALL)
def test_content_and_reasoning_are_read_back_from_every_template(chat_with, name):
    chat = chat_with(name)
    for reasoning in (None, "It is\nabout money."):
        prompt, text = written(chat, Message("assistant", "billing", reasoning=reasoning))
        parsed = chat.parser.parse(text, prompt)
        assert (parsed.content.lstrip(" "), parsed.reasoning) == ("billing", reasoning or "")
        assert streamed(chat.parser, text, prompt, None) == parsed


def writes_calls(template):
    return "tool_calls" in template


@pytest.mark.parametrize("name", [name for name in ALL if writes_calls(ALL[name])])
@settings(max_examples=8, derandomize=True, deadline=None, phases=[Phase.generate])
@given(calls=CALLS, content=st.just("") | WORDS, reasoning=THOUGHTS, size=st.integers(1, 9))
def test_calls_are_read_back_from_every_template(chat_with, name, calls, content, reasoning, size):
    chat = chat_with(name)
    # DeepSeek's templates list no tools, and some end the turn after a second call.
    tools, calls = ((), calls[:2]) if name.startswith("deepseek") else (TOOLS, calls)
    try:
        answer = Message("assistant", content, reasoning=reasoning, calls=tuple(calls))
        prompt, text = written(chat, answer, tools)
    except RenderError:
        return
    parsed = chat.parser.parse(text, prompt, TOOLS)
    assert as_json(parsed.calls) == as_json(calls), text
    if not (name == "gptoss" and calls):  # which writes the text beside a call as reasoning
        assert (parsed.content.strip(), parsed.reasoning) == (content, reasoning or ""), text
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    assert streamed(chat.parser, pieces, prompt, TOOLS) == parsed
