"""What is sent of a reply, however its text is cut into pieces."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests import tiny
from tunesmith.server.completion import Choice

TEXTS = st.text("ab ", min_size=1, max_size=4)
ARGUMENTS = {"port": "Oslo, days: 9\n", "days": 3, "deep": True, "at": [1, 2]}
TYPES = {"port": "string", "days": "integer", "deep": "boolean", "at": "array"}
SCHEMA = {"properties": {name: {"type": kind} for name, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}]
# A call in each of three syntaxes: JSON, tags as in Qwen3.5, and quoted values as in Gemma 4.
CALLS = [
    '<call>{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}</call>',
    "<call>\n<function={{ c.name }}>\n{% for k, v in c.arguments.items() %}<parameter={{ k }}>\n"
    "{{ v }}\n</parameter>\n{% endfor %}</function>\n</call>",
    "<call>call:{{ c.name }}{{ '{' }}{% for k, v in c.arguments.items() %}{{ k }}:"
    "{{ '<q>' + v + '<q>' if v is string else v | tojson }}{{ ',' if not loop.last }}"
    "{% endfor %}}</call>",
]
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content or '' }}{% for c in m.tool_calls or [] %}{% set c = c.function %}CALL"
    "{% endfor %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def sent(choice, pieces):
    return "".join(map(choice.add, pieces)) + choice.finish(has_stopped=True)


@given(st.lists(TEXTS), st.lists(TEXTS, max_size=3))
def test_nothing_of_a_stop_string_is_sent(pieces, stops):
    while any(stop in "".join(pieces[:-1]) for stop in stops):
        pieces = pieces[:-1]  # the model is stopped there
    text = "".join(pieces)
    end = min((text.index(stop) for stop in stops if stop in text), default=None)
    assert sent(Choice(stops), pieces) == text[:end]


@pytest.mark.parametrize("syntax", CALLS)
def test_calls_are_read_back_from_the_templates_own_text(syntax, tmp_path):
    folder = tiny.save_tokenizer(tmp_path, TEMPLATE.replace("CALL", syntax))
    call = {"type": "function", "function": {"name": "tide", "arguments": ARGUMENTS}}
    turn = {"role": "assistant", "content": "1 < 2. ", "tool_calls": [call, call]}
    text = AutoTokenizer.from_pretrained(folder).apply_chat_template([turn], tokenize=False)
    text = text.partition("assistant\n")[2].removesuffix("<|im_end|>\n")
    parser = tiny.chat_of(folder).parser

    assert sent(choice := Choice((), parser.stream([], TOOLS)), text) == "1 < 2."
    assert [json.loads(one["function"]["arguments"]) for one in choice.calls] == [ARGUMENTS] * 2
    broken = text[: text.index("Oslo")]
    assert sent(choice := Choice((), parser.stream([], TOOLS)), broken) == broken
    assert not choice.calls
