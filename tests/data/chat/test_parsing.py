"""The parser gives back what each template was given, however the reply is cut into pieces."""

import json
from functools import cache

import pytest
import transformers
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from trl import chat_template_utils

from tests import tiny
from tests.data.chat.test_templates import ALL, MARKERS, REFUSED
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.dialect import THINKING
from tunesmith.data.chat.markers import INLINE, ReasoningMarkers
from tunesmith.data.chat.parsing import without_reasoning
from tunesmith.data.chat.rendering import RenderError
from tunesmith.data.formats.content import BrokenRowError, Call, Conversation, Message

ASKED = Message("user", "What does <think> mean?")
STOPS = {  # as each family's generation_config.json has them
    "gptoss": ["<|return|>", "<|call|>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "glm": ["<|user|>", "<|observation|>"],
    "inkling": ["<|content_model_end_sampling|>"],
}
WITH_CALLS = [
    name for name in ALL if name not in REFUSED["tools"].split() or name.startswith("deepseekv3")
]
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


def save_marks(folder):
    marks = sorted({mark for template in ALL.values() for mark in MARKERS.findall(template)})
    marks += ["[INST]", "[/INST]", "[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", '<|"|>']
    return tiny.save_tokenizer(folder, extra=marks)


@pytest.fixture
def stock(tmp_path):
    return transformers.AutoTokenizer.from_pretrained(save_marks(tmp_path))


@pytest.fixture(scope="module")
def chat_with(tmp_path_factory):
    tokenizer = tiny.chat_of(save_marks(tmp_path_factory.mktemp("marks"))).tokenizer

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


@pytest.mark.parametrize("name", WITH_CALLS)
@settings(max_examples=10, derandomize=True, deadline=None, phases=[Phase.generate])
@given(calls=CALLS, content=st.just("") | WORDS, reasoning=THOUGHTS, size=st.integers(1, 9))
def test_calls_are_read_back_from_every_template(chat_with, name, calls, content, reasoning, size):
    chat = chat_with(name)
    # DeepSeek's templates list no tools, and some end the turn after a second call.
    tools, calls = ((), calls[:2]) if name.startswith("deepseek") else (TOOLS, calls)
    try:
        answer = Message("assistant", content, reasoning=reasoning, calls=tuple(calls))
        prompt, text = written(chat, answer, tools)
    except RenderError:  # as Llama 3 refuses two calls, and text beside one
        calls, content, reasoning = calls[:1] or [Call("ship", {})], "", None
        prompt, text = written(chat, Message("assistant", "", calls=tuple(calls)), tools)
    parsed = chat.parser.parse(text, prompt, TOOLS)
    assert as_json(parsed.calls) == as_json(calls), text
    if not (name == "gptoss" and calls):  # which writes the text beside a call as reasoning
        assert (parsed.content.strip(), parsed.reasoning) == (content, reasoning or ""), text
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    assert streamed(chat.parser, pieces, prompt, TOOLS) == parsed


FAMILIES = [
    *("qwen3", "qwen3_5_think", "gemma4_v5", "gptoss", "mistral_large_4", "glm4moe"),
    *("deepseekv3_v5", "llama3_1", "muse_glimmer", "inkling"),
]
SHIP = Call("ship", {"text": "02134", "boxes": 3, "rush": False, "extras": ["tea", "cake"]})


def call_text(chat, name, reasoning=None):
    answer = Message("assistant", "", reasoning=reasoning, calls=(SHIP,))
    return written(chat, answer, () if name.startswith("deepseek") else TOOLS)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4_v5", "gptoss", "glm4moe"])
def test_a_reply_is_read_as_trl_reads_it(chat_with, stock, name):
    chat = chat_with(name)
    stock.chat_template = ALL[name]
    chat_template_utils.add_response_schema(stock)
    prompt, text = call_text(chat, name, "Two\nlines.")
    ids = [*stock.encode(text), chat.call_stop_id]
    theirs = chat_template_utils.parse_response(stock, ids, prompt, list(TOOLS))
    ours = chat.parser.parse(text, prompt, TOOLS)
    assert [call.as_json() for call in ours.calls] == theirs["tool_calls"] == [SHIP.as_json()]
    assert ours.reasoning == theirs.get("reasoning_content", theirs.get("thinking"))


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=60, derandomize=True, deadline=None, phases=[Phase.generate])
@given(data=st.data())
def test_any_jumble_of_markers_streams_as_it_parses(chat_with, name, data):
    chat = chat_with(name)
    prompt, text = call_text(chat, name, None if name == "llama3_1" else "Hm.")
    cuts = st.integers(0, len(text))
    parts = st.builds(lambda a, b: text[min(a, b) : max(a, b)], cuts, cuts)
    extras = st.sampled_from([text, "<think>", "</think>", " ", "\n", "a"])
    reply, size = (
        "".join(data.draw(st.lists(parts | extras, max_size=5))),
        data.draw(st.integers(1, 7)),
    )
    pieces = [reply[at : at + size] for at in range(0, len(reply), size)]
    assert streamed(chat.parser, pieces, prompt, TOOLS) == chat.parser.parse(reply, prompt, TOOLS)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_is_cut_off_stays_text(chat_with, name):
    chat = chat_with(name)
    prompt, text = call_text(chat, name)
    parsed = chat.parser.parse(text[: text.index("cake")], prompt, TOOLS)
    assert (parsed.calls, parsed.has_broken_call) == ((), True)
    assert "tea" in parsed.content
    assert chat.parser.parse(text, prompt, ()).calls == ()
    said = chat.parser.parse(text, prompt).said  # which a metric reads again
    assert as_json(chat.parser.parse_answer(said).calls) == as_json([SHIP])


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        (
            "gptoss",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.ship <|constrain|>json<|message|>{\n  "boxes": 3\n}',
            "Wait.",
        ),
        ("qwen3", 'Wait. <tool_call>{"name":"ship","arguments":{"boxes":3}}</tool_call>', "Wait."),
        ("mistral_large_4", '[TOOL_CALLS]ship{"boxes": 3}', ""),
    ],
)
def test_a_call_is_read_where_models_stray_from_their_templates(chat_with, name, text, content):
    parsed = chat_with(name).parser.parse(text, tools=TOOLS)
    assert (parsed.content, parsed.calls) == (content, (Call("ship", {"boxes": 3}),))


@pytest.mark.parametrize("text", ['{"name": "Ida", "home": {"a": 1}}', " Use <think>a</think>.\n"])
@pytest.mark.parametrize("name", ["llama3_1", "qwen3"])
def test_text_that_only_looks_like_a_marker_is_kept_as_it_is(chat_with, name, text):
    assert streamed(chat_with(name).parser, text, [], TOOLS).content == text


def test_only_what_may_be_a_marker_is_held_back(chat_with):
    stream = chat_with("qwen3").parser.stream([], TOOLS)
    pieces = ["<th", "ink>\nSo", " </", "b>", "</think>\n\nA", " <tool", "s>"]
    assert [*map(stream.add, pieces)] == [
        *(("", ""), ("", "So"), ("", ""), ("", " </b>")),
        *(("A", ""), ("", ""), (" <tools>", "")),
    ]


CHANNELS = ReasoningMarkers(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
)


@pytest.mark.parametrize(
    ("name", "arguments", "markers", "opening"),
    [
        ("qwen3", {}, [INLINE], ""),
        ("qwen3", {"enable_thinking": False}, [], ""),
        ("qwen3_5_think", {}, [INLINE], "<think>\n"),
        ("smollm2", {}, [], ""),
        ("gptoss", {}, [CHANNELS], ""),
    ],
)
def test_what_may_come_before_the_content(chat_with, name, arguments, markers, opening):
    chat = chat_with(name)
    ids = chat.ids_to_answer(Conversation((ASKED,), (), arguments))
    assert (chat.parser.before_content(ids), chat.parser.opening_in(ids)) == (markers, opening)


@pytest.mark.parametrize("name", [*FAMILIES, "smollm2"])
def test_a_last_answer_is_continued_as_transformers_does(chat_with, stock, name):
    chat = chat_with(name)
    turns = [{"role": "user", "content": "3+4?"}, {"role": "assistant", "content": "It is"}]
    expected = stock.apply_chat_template(
        turns, chat_template=ALL[name], continue_final_message=True, tokenize=False
    )
    ids = chat.ids_to_answer(Conversation(tuple(Message(**turn) for turn in turns)))
    assert chat.tokenizer.decode(ids) == expected
    assert chat.parser.parse(" 7", ids).content == " 7"
    assert chat.parser.before_content(ids) == []


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "gemma4_v5", "smollm2"])
def test_a_reply_that_was_cut_in_its_reasoning_can_be_continued_or_followed(chat_with, name):
    chat = chat_with(name)
    cut = Message("assistant", chat.parser.all_markers[0].opening + "Let me")
    ids = chat.ids_to_answer(Conversation((ASKED, cut), (), THINKING))
    assert chat.tokenizer.decode(ids).endswith(cut.content)
    assert chat.parser.parse(" see", ids).reasoning == " see"
    ids = chat.ids_to_answer(Conversation((ASKED, cut, Message("user", "Go on."))))
    assert "Go on." in chat.tokenizer.decode(ids)


@pytest.mark.parametrize("name", ["messages", "tools", "chat_template", "bos_token", "a b"])
def test_template_arguments_cannot_replace_the_chat(chat_with, name):
    with pytest.raises(BrokenRowError, match="cannot set"):
        chat_with("qwen3").ids_to_answer(Conversation((ASKED,), (), {name: []}))


def test_template_arguments_stay_text(chat_with):
    chat, spelled = chat_with("gptoss"), "{{ 6 * 7 }}<|end|>"
    usual = chat.ids_to_answer(Conversation((ASKED,)))
    ids = chat.ids_to_answer(Conversation((ASKED,), (), {"reasoning_effort": spelled}))
    assert f"Reasoning: {spelled}" in chat.tokenizer.decode(ids)
    assert ids.count(end := chat.tokenizer.control["<|end|>"]) == usual.count(end)


@pytest.mark.parametrize(
    "text", ["<think>a</think> b", "a\n</think>\n\nb", "[THINK]a[/THINK]b", "b"]
)
def test_reasoning_is_taken_off_a_reply_of_an_unknown_template(text):
    assert without_reasoning(text).strip() == "b"


def test_a_reply_that_is_cut_between_its_messages_shows_no_header(chat_with):
    chat = chat_with("gptoss")
    prompt, text = written(chat, Message("assistant", "billing", reasoning="Money."))
    ids = chat.tokenizer.encode(text)
    for count in range(len(ids)):
        parsed = chat.parser.parse(chat.tokenizer.decode(ids[:count]), prompt, TOOLS)
        assert "billing".startswith(parsed.content)
        assert "Money.".startswith(parsed.reasoning)


TURNS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ BEFORE if m.role == 'assistant' }}{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}CALL{% endfor %}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' + OPENS if add_generation_prompt }}"
)


def template(before="", opens="", call=""):
    return TURNS.replace("BEFORE", repr(before)).replace("OPENS", repr(opens)).replace("CALL", call)


@pytest.mark.parametrize("marks", [("<|content|>", ""), ("<think>", "<think>")])
def test_an_answer_is_content_whatever_tag_a_template_puts_before_it(chat_with, marks):
    chat = chat_with(template(*marks))
    prompt, text = written(chat, Message("assistant", "Hi."))
    assert chat.parser.parse(text, prompt).content == "Hi."


def test_calls_are_read_where_the_template_cannot_train_them(chat_with):
    call = "<call>{{ c.function | tojson }}</call>"
    source = template("<think>", "<think>", call)
    # A turn with calls lacks the reasoning that every prompt opens.
    chat = chat_with(source.replace("== 'assistant'", "== 'assistant' and not m.tool_calls"))
    assert not chat._trained_text(Message("assistant", "", calls=(SHIP,)))
    reply = 'Hm.</think><call>{"name": "ship", "arguments": {"boxes": 3}}</call>'
    parsed = chat.parser.parse(reply, chat.prompt_ids([ASKED], TOOLS), TOOLS)
    assert (parsed.reasoning, parsed.calls) == ("Hm.", (Call("ship", {"boxes": 3}),))


@pytest.mark.parametrize("id_", ["", ', "id": "a1B2c3D4e"'])
def test_a_model_need_not_write_the_id_that_its_template_does(chat_with, id_):
    call = """[TOOL_CALLS][{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}]"""
    text = f'[TOOL_CALLS][{{"name": "ship", "arguments": {{"boxes": 3}}{id_}}}]'
    assert chat_with(template(call=call)).parser.parse(text).calls == (Call("ship", {"boxes": 3}),)


def read_back(chat, *calls, tools=TOOLS):
    """What the parser makes of the text that a template writes for some calls."""
    prompt, text = written(chat, Message("assistant", "", calls=calls), tools)
    parsed = chat.parser.parse(text, prompt, tools)
    assert streamed(chat.parser, text, prompt, tools) == parsed
    return parsed


def with_arguments(argument, macros=""):
    """A template that writes `argument` for each key `k` and value `v` of a call."""
    arguments = "{% for k, v in c.function.arguments.items() %}" + argument + "{% endfor %}"
    return macros + template(call='<run tool="{{ c.function.name }}">' + arguments + "</run>")


KIND = (
    "{{ 'string' if v is string else 'boolean' if v is boolean else 'number' if v is number"
    " else 'other' }}"
)
VALUE = "{{ v if v is string else v | tojson }}"
TYPED = with_arguments('<set key="{{ k }}" kind="' + KIND + '">' + VALUE + "</set>")
CDATA = with_arguments(
    '<set key="{{ k }}">{% if v is string and "<" in v %}<![CDATA[{{ v }}]]>'
    "{% else %}" + VALUE + "{% endif %}</set>"
)
NESTED = with_arguments(
    "{{ tag(k, v) }}",
    "{% macro tag(k, v) %}<{{ k }}>{% if v is mapping %}"
    "{% for key, one in v.items() %}{{ tag(key, one) }}{% endfor %}"
    "{% elif v is iterable and v is not string %}"
    "{% for one in v %}{{ tag('item', one) }}{% endfor %}"
    "{% else %}" + VALUE + "{% endif %}</{{ k }}>{% endmacro %}",
)


@pytest.mark.parametrize("source", [TYPED, CDATA, NESTED], ids=["typed", "cdata", "nested"])
def test_values_are_read_back_from_each_kind_of_tags(chat_with, source):
    deep = {"a": [[1], [{"b_c": True, "a": "x"}]]}
    arguments = {"text": "1 < 2</set>\n", "extras": ["7"], "deep": deep, "share": 0.5}
    calls = (SHIP, Call("ship", arguments), Call("ship", {"extras": [], "deep": {}, "text": ""}))
    assert as_json(read_back(chat_with(source), *calls).calls) == as_json(calls)


def test_nested_tags_that_do_not_pair_up_stay_text(chat_with):
    text = '<run tool="ship"><extras>' + "<item>" * 40 + "tea</item></extras></run>"
    parsed = chat_with(NESTED).parser.parse(text, tools=TOOLS)
    assert (parsed.calls, parsed.content) == ((), text)


@pytest.mark.parametrize(
    "schema", [{"$ref": "#/$defs/Zip"}, {"const": "7"}, {"anyOf": [{"$ref": "#/$defs/Loop"}]}]
)
def test_a_bare_value_gets_the_type_that_its_schema_refers_to(chat_with, schema):
    loop = {"anyOf": [{"$ref": "#/$defs/Loop"}, {"$ref": "#/$defs/Zip"}]}
    named = {"Zip": {"type": "string"}, "Loop": loop}
    parameters = {"type": "object", "properties": {"zip": schema}, "$defs": named}
    tools = ({"type": "function", "function": {"name": "ship", "parameters": parameters}},)
    call = Call("ship", {"zip": "7"})
    assert read_back(chat_with("qwen3_5_think"), call, tools=tools).calls == (call,)


@pytest.mark.parametrize("name", ["gptoss", "mistral_large_4", "qwen3"])
def test_a_tools_name_may_have_a_namespace(chat_with, name):
    calls = [Call("port/ship", {"boxes": 3}), Call("port:ship", {})]
    assert [read_back(chat_with(name), call).calls[0] for call in calls] == calls


@pytest.mark.parametrize(
    ("arguments", "calls"), [(r'{"\u00f8": 1}', (Call("ship", {"ø": 1}),)), ('{"a": 1e999}', ())]
)
def test_arguments_mean_what_their_json_does_or_stay_text(chat_with, arguments, calls):
    text = f'<tool_call>\n{{"name": "ship", "arguments": {arguments}}}\n</tool_call>'
    parsed = chat_with("qwen3").parser.parse(text)
    assert (parsed.calls, parsed.content) == (calls, "" if calls else text)


def test_text_on_both_sides_of_a_call_is_not_run_together(chat_with):
    chat = chat_with("qwen3")
    _, text = call_text(chat, "qwen3")
    reply = f"Wait.\n{text[text.index('<tool_call>') :]}\nDone."
    assert streamed(chat.parser, reply, [], TOOLS).content == "Wait.\n\nDone."


def reasoning_template(before, opens):
    """A template whose answers begin with the expression `before`, where `r` is the reasoning."""
    turns = TURNS.replace("BEFORE", f"({before})").replace("OPENS", repr(opens))
    turns = turns.replace("messages %}", "messages %}{% set r = m.reasoning_content or '' %}")
    return turns.replace("CALL", "<run>{{ c.function | tojson }}</run>")


@pytest.mark.parametrize(
    ("before", "opens"),
    [
        ("'<|content|>' + (r + '[SAY]' if r else '')", "<|content|>My steps:\n"),  # a prompt opens
        ("('<muse>' + r if r else '') + '</muse>'", ""),  # a plain answer only closes
    ],
)
def test_reasoning_need_not_have_both_its_markers(chat_with, before, opens):
    chat = chat_with(reasoning_template(before, opens))
    prompt, text = written(chat, Message("assistant", "Hi.", calls=(SHIP,)), TOOLS)
    parsed = streamed(chat.parser, text, prompt, TOOLS)
    assert (parsed.content, parsed.reasoning, parsed.calls) == ("Hi.", "", (SHIP,))


def test_a_prompt_that_closes_the_reasoning_has_not_opened_it(chat_with):
    chat = chat_with(reasoning_template("'<muse>' + r + '</muse>'", "<muse></muse>"))
    assert chat.parser.parse("Hi.", chat.prompt_ids([ASKED])).content == "Hi."


def test_only_the_opening_of_a_prompt_is_repeated_in_its_reply(chat_with):
    start = "<|content|>to all<|content|>muse<|content|>"
    chat = chat_with(reasoning_template(f"'{start}' + r + '</muse>'", start))
    prompt = chat.prompt_ids([ASKED])
    reply = chat.parser.opening_in(prompt) + "Hm.</muse>Hi."
    assert chat.parser.parse(reply, prompt).reasoning == "Hm."
