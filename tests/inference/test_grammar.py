import json
import socket
from dataclasses import replace
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLParserLimits

from tests import tiny
from tests.data.chat.test_parsing import chat_with  # noqa: F401
from tunesmith.config import DeviceOptions, ReplyOptions, RowOptions
from tunesmith.config.schemas import schema_text
from tunesmith.data.chat.dialect import THINKING
from tunesmith.data.chat.parsing import Parsed
from tunesmith.data.formats.content import Conversation, Message
from tunesmith.errors import ConfigError
from tunesmith.inference import grammar
from tunesmith.inference.batched import write_all
from tunesmith.inference.grammar import after_reasoning, for_schema
from tunesmith.inference.request import Request
from tunesmith.inference.ticket import Ticket
from tunesmith.prediction.labels import choices_for
from tunesmith.setup.saved_model import SavedModel

LEAVES = [
    {"type": "null"},
    {"type": "boolean"},
    {"type": "integer", "minimum": -20, "maximum": 300},
    {"type": "number", "minimum": 0, "exclusiveMaximum": 1.5},
    {"type": "string", "maxLength": 4},
    {"type": "string", "minLength": 2, "maxLength": 3},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
    {"enum": ["sea", "<|im_end|>", 'a "b"', "é", 3, None]},
]
SCHEMAS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.one_of(
        inner.map(lambda items: {"type": "array", "items": items, "maxItems": 2}),
        st.lists(inner, min_size=2, max_size=2).map(lambda options: {"anyOf": options}),
        st.dictionaries(st.sampled_from(["a", "größe", "properties"]), inner, min_size=1).map(
            lambda named: {"type": "object", "properties": named, "required": list(named)[1:]}
        ),
    ),
    max_leaves=4,
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text('aé\n"\\ <s>🌊'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("aé "), inner),
    max_leaves=5,
)
LAYOUTS = [{}, {"separators": (",", ":")}, {"indent": 4}, {"indent": "\t", "ensure_ascii": False}]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    is_good: bool | None = None


class Home(pydantic.BaseModel):
    pets: list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]] = pydantic.Field(
        max_length=2
    )
    name: str = pydantic.Field(max_length=3)


@pytest.fixture(scope="module", params=["bytes", "pieces", "legacy"])
def model(request, tmp_path_factory):
    """Its head has more rows than its tokenizer has tokens."""
    folder = tmp_path_factory.mktemp(request.param)
    tiny.random_model("llama").save_pretrained(folder)
    tiny.save_tokenizer(folder, kind=request.param)
    opened = SavedModel(folder, DeviceOptions.parse({"device": "cpu", "precision": "fp32"}))
    assert opened.chat.tokenizer.size < tiny.VOCABULARY
    return opened


def request_for(schema, chat, seed=0, **options):
    options = {"temperature": 1.5, "seed": seed, "max_new_tokens": 200} | options
    kept_to = for_schema(schema, chat, [7, 8])
    return Request([7, 8], chat.stop_ids, ReplyOptions.parse(options), grammar=kept_to)


def replies_to(schema, model, count=4, **options):
    asked = [request_for(schema, model.chat, seed, **options) for seed in range(count)]
    return write_all(model.loaded, model.chat.tokenizer, asked)


def after(text, schema, chat):
    """The tokens that may follow `text`, or None if it is itself refused."""
    constraint = for_schema(schema, chat, []).start()
    for id_ in chat.tokenizer.encode(chat.tokenizer.escape(text), continuing=True):
        if not constraint.allowed()[id_]:
            return None
        constraint.accept(id_, 1.0)
    return set(np.flatnonzero(constraint.allowed()).tolist())


def is_whole(text, schema, chat):
    return set(chat.stop_ids) <= (after(text, schema, chat) or set())


@settings(max_examples=15)
@given(schema=SCHEMAS)
def test_a_random_model_writes_valid_json_and_then_stops(model, schema):
    ended = [reply for reply in replies_to(schema, model) if reply.stopped]
    assert ended
    for reply in ended:
        jsonschema.validate(json.loads(reply), schema)
        assert reply.ids[-1] in model.chat.stop_ids


def test_pydantic_reads_what_its_schema_gives(model):
    replies = replies_to(Home.model_json_schema(), model, 12)
    assert len({Home.model_validate_json(reply).model_dump_json() for reply in replies}) > 6


@settings(max_examples=30)
@given(value=VALUES, layout=st.sampled_from(LAYOUTS))
def test_any_usual_layout_is_allowed(model, value, layout):
    assert is_whole(json.dumps(value, **layout), {}, model.chat)


def test_a_string_takes_no_control_token_and_no_spare_row_of_the_head(model):
    tokenizer = model.chat.tokenizer
    allowed = after('"a', {"type": "string"}, model.chat)
    assert len(allowed) > 150
    assert max(allowed) < tokenizer.size
    assert not allowed & set(tokenizer.control.values())


def test_a_marker_that_the_tokenizer_does_not_call_special_is_kept_out_too(tmp_path):
    tiny.save_tokenizer(tmp_path, tiny.CHATML.replace("<|im_start|>", "[TURN]"), extra=["[TURN]"])
    spec = json.loads((tmp_path / "tokenizer.json").read_text(encoding="utf-8"))
    spec["added_tokens"][-1]["special"] = False
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    chat = tiny.chat_of(tmp_path, tiny.VOCABULARY)
    assert chat.tokenizer.added_ids["[TURN]"] not in after('"a', {"type": "string"}, chat)


def test_a_model_that_loves_white_space_still_ends(model):
    tokenizer = model.chat.tokenizer
    blank = [n for n in range(tokenizer.size) if tokenizer.decode([n]).isspace()]
    asked = request_for({"const": [1]}, model.chat, temperature=0)
    asked = replace(asked, logit_bias=dict.fromkeys(blank, 100.0))
    (reply,) = write_all(model.loaded, tokenizer, [asked])
    assert reply.stopped
    assert reply != "[1]"
    assert json.loads(reply) == [1]


def test_a_reply_that_runs_out_of_tokens_has_not_stopped(model):
    (reply,) = replies_to({"type": "string", "minLength": 90}, model, 1, max_new_tokens=5)
    assert (reply.stopped, len(reply.ids)) == (False, 5)


def test_a_matcher_that_gives_up_cuts_its_own_reply_alone(model, monkeypatch):
    usual = request_for({"type": "boolean"}, model.chat)
    monkeypatch.setattr(grammar, "LLParserLimits", lambda **_: LLParserLimits(step_max_items=3))
    limited = request_for({"type": "array", "minItems": 9, "title": "limited"}, model.chat)
    cut, whole = write_all(model.loaded, model.chat.tokenizer, [limited, usual])
    assert (cut.stopped, whole.stopped) == (False, True)
    assert len(cut.ids) < 9


def test_an_object_takes_other_keys_only_if_its_schema_says_so(llama):
    chat, listed = tiny.chat_of(llama), {"type": "object", "properties": {"a": {}}}
    more = '{"a": 1, "b": 2}'
    assert not is_whole(more, listed, chat)
    assert not is_whole(f"[{more}]", {"items": {"$ref": "#/$defs/x"}, "$defs": {"x": listed}}, chat)
    assert is_whole(more, listed | {"additionalProperties": True}, chat)
    assert is_whole(more, listed | {"required": ["a", "b"]}, chat)
    assert is_whole(more, listed | {"allOf": [{"properties": {"b": {}}}]}, chat)
    assert is_whole(json.dumps(listed), {"const": listed}, chat)
    assert "additionalProperties" not in listed


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "text"}, "type of schema is 'text', and not one of object"),
        ({"type": "object", "propertes": {}}, "'propertes', which should be 'properties'"),
        ({"properties": {"a": {"enums": [1]}}}, "schema/properties/a has 'enums'"),
        ({"properties": {"urgent": {}}, "required": ["urgnet"]}, "its property is 'urgent'"),
        ({"category": "billing", "urgent": True}, "no example of a reply"),
        ({"name": "x", "schema": {"type": "null"}}, "wraps a JSON Schema"),
        ({"type": "array", "uniqueItems": True}, "list in place of a set"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"oneOf": [{"type": "object"}, {"type": "object"}]}, r"oneOf .* supported.\n.*anyOf"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        ({"$ref": "#/$defs/gone"}, "does not exist"),
        ({"const": float("nan")}, "not JSON compliant"),
        ({"const": "a" * 2**20}, "over 1,048,576 characters"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(llama, schema, reason):
    with pytest.raises(ConfigError, match=reason):
        for_schema(schema, tiny.chat_of(llama), [])


def test_a_reference_is_never_fetched(llama, tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        remote = f"http://127.0.0.1:{server.getsockname()[1]}/other.json"
        for address in (remote, (tmp_path / "other.json").as_uri()):
            with pytest.raises(ConfigError, match=r"\$defs"):
                for_schema({"$ref": address}, tiny.chat_of(llama), [])
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_waiting_replies_share_one_matcher(llama, monkeypatch):
    made = []

    def counted(*arguments, **options):
        made.append(LLMatcher(*arguments, **options))
        return made[-1]

    monkeypatch.setattr(grammar, "LLMatcher", counted)
    chat = tiny.chat_of(llama)
    for_schema({"type": "null"}, chat, [])
    at_first = len(made)
    tickets = [Ticket(request_for({"type": "null"}, chat), chat.tokenizer) for _ in range(50)]
    assert len(made) == at_first > 0
    held = [value for ticket in tickets for value in vars(ticket.constraint).values()]
    assert not any(isinstance(value, LLMatcher) for value in held)


REASONING = [
    "qwen3",
    "gptoss",
    "gemma4",
    "glm4moe",
    "qwen3_5_think",
    "deepseek_r1_distill",
    "inline",
]
TRAINED_IN_TAGS = ("inline", "gemma4")
SMALL = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}


def answered(chat, content, reasoning):
    """The ids of a prompt, and those that training gives its answer."""
    turns = (Message("user", "Which?"), Message("assistant", content, reasoning=reasoning))
    conversation = Conversation(turns, chat_template_kwargs=THINKING)
    own = chat.of_chat(conversation)
    return own.encode_answer(own.history(conversation))


def ticket_after(prompt, kept_to, chat, written):
    options = ReplyOptions.parse({})
    ticket = Ticket(Request(prompt, chat.stop_ids, options, grammar=kept_to), chat.tokenizer)
    for id_ in written:
        if not ticket.has_ended:
            assert ticket.constraint.allowed()[id_], f"{ticket.reply!r} cannot go on"
            ticket.add(id_, 0.5)
    return ticket


@pytest.mark.parametrize("reasoning", ['One {"n": 3}, or\ntwo.', None])
@pytest.mark.parametrize("name", REASONING)
def test_a_reply_may_reason_as_its_template_does(chat_with, name, reasoning):  # noqa: F811
    chat, inline = chat_with(tiny.CHATML if name == "inline" else name), name in TRAINED_IN_TAGS
    prompt, ids = answered(chat, '{"n": 2}', reasoning)
    reply = ticket_after(prompt, for_schema(SMALL, chat, prompt, inline), chat, ids).reply
    assert reply.stopped
    assert chat.parser.parse(reply, prompt) == Parsed('{"n": 2}', reasoning or "")

    prompt, ids = answered(chat, "sea", reasoning)
    labels = choices_for(RowOptions.parse({"labels": ["sea", "moon"]}), chat, None, inline)
    reply = ticket_after(prompt, after_reasoning(labels, chat, prompt, inline), chat, ids).reply
    assert (reply.stopped, reply.probability) == (True, 0.5)  # of the label alone
    assert chat.parser.parse(reply, prompt) == Parsed("sea", reasoning or "")


@pytest.mark.parametrize("name", REASONING)
def test_any_reply_that_ends_has_valid_content_for_the_parser(chat_with, name):  # noqa: F811
    chat, inline = chat_with(tiny.CHATML if name == "inline" else name), name == "inline"
    prompt, _ = answered(chat, "{}", "Hm.")
    markers, has_reasoned = chat.parser.before_content(prompt, inline)[0], []
    texts = (markers.opening, markers.closing + markers.header)
    opening, whole = (chat.tokenizer.encode(text, continuing=True) for text in texts)
    kept_to = for_schema(SMALL, chat, prompt, inline)
    spelled = chat.tokenizer.encode(chat.tokenizer.escape(texts[1]))
    for seed in range(12):
        random, ticket = np.random.default_rng(seed), ticket_after(prompt, kept_to, chat, [])
        stray = random.integers(chat.tokenizer.size, size=6).tolist()
        closing = spelled if seed % 2 else whole
        wished = [*opening[: seed % 3 * 9], *stray, *chat.stop_ids, *closing]
        while not ticket.has_ended:
            allowed = np.flatnonzero(ticket.constraint.allowed())
            wish = wished.pop(0) if wished else None
            ticket.add(int(wish if wish in allowed else random.choice(allowed)))
        if ticket.stopped:
            parsed = chat.parser.parse(ticket.reply, prompt, ())
            jsonschema.validate(json.loads(parsed.content), SMALL)
            has_reasoned.append(bool(parsed.reasoning))
    assert sum(has_reasoned) >= 6


def test_a_model_that_was_never_trained_to_reason_starts_at_once(llama):
    chat = tiny.chat_of(llama)
    prompt, _ = answered(chat, "{}", None)
    (opening,) = chat.tokenizer.encode("<")
    assert not for_schema(SMALL, chat, prompt).start().allowed()[opening]
    assert for_schema(SMALL, chat, prompt, inline=True).start().allowed()[opening]


def test_annotations_are_no_slips_and_a_list_of_models_is_a_schema(llama):
    chat, notes = tiny.chat_of(llama), ["title", "description", "default", "example", "nullable"]
    assert is_whole("1", {"type": "integer", **dict.fromkeys(notes, "x"), "x-unit": "m"}, chat)
    assert is_whole('[{"kind": "dog"}]', json.loads(schema_text(list[Dog])), chat)


@given(schema=SCHEMAS, seed=st.integers(0, 99))
def test_checking_one_token_agrees_with_the_mask(model, schema, seed):
    constraint, random = for_schema(schema, model.chat, [7]).start(), np.random.default_rng(seed)
    stops = model.chat.stop_ids
    for _ in range(6):
        mask = constraint.allowed()[: tiny.VOCABULARY]
        passed = {
            id_ for id_ in range(len(mask)) if not mask[id_] and constraint.allowed(id_) is None
        }
        assert not passed
        if (token := int(random.choice(np.flatnonzero(mask)))) in stops:
            break
        assert constraint.allowed(token) is None
        constraint.accept(token, 1.0)
