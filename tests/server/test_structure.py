"""Schemas and forced tools, through OpenAI's client and LangChain. The weights are random."""

import json
from enum import Enum
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

ASKED = [{"role": "user", "content": "When is the tide?"}]


class Port(Enum):
    OSLO = "Oslo"
    TROMSO = "Tromsø"


class Tide(BaseModel):
    """Look up the tide."""

    port: Port  # which is a $ref
    is_high: bool


class Moon(BaseModel):
    phase: Literal["new", "full"]


TOOLS = [openai.pydantic_function_tool(Tide), openai.pydantic_function_tool(Moon)]
TIDE = '{"name": "Tide", "arguments": {"port": "Oslo", "is_high": true}}'


def parsed(actor, stream=False, **options):
    completions, asked = actor.client.chat.completions, {"model": "", "messages": ASKED} | options
    if not stream:
        return completions.parse(**asked).choices
    with completions.stream(**asked) as events:
        return events.get_final_completion().choices


def arguments_of(choice):
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    return [call.function.parsed_arguments for call in choice.message.tool_calls]


@pytest.mark.parametrize("stream", [False, True])
def test_every_sample_fits_the_schema(cast, stream):
    choices = parsed(cast("chatml"), stream, response_format=Tide, n=8, temperature=3, seed=0)
    assert len({choice.message.parsed.model_dump_json() for choice in choices}) > 1


@pytest.mark.parametrize("name", ["chatml", "qwen3_5_nothink"])
@pytest.mark.parametrize("stream", [False, True])
def test_forced_calls_fit_their_tools(cast, name, stream):
    def kinds(**options):
        choices = parsed(cast(name), stream, tools=TOOLS, n=8, temperature=9, seed=0, **options)
        return {tuple(map(type, arguments_of(choice))) for choice in choices}

    assert kinds(tool_choice={"type": "function", "function": {"name": "Tide"}}) == {(Tide,)}
    assert kinds(tool_choice="required", parallel_tool_calls=False) == {(Tide,), (Moon,)}


def test_a_model_may_make_several_calls(cast):
    actor = cast("qwen3")
    actor.says(f"[{TIDE}, {TIDE}]")
    (choice,) = parsed(actor, tools=TOOLS, tool_choice="required")
    assert arguments_of(choice) == [Tide(port="Oslo", is_high=True)] * 2


def test_a_forced_call_that_is_cut_is_no_call(cast):
    actor = cast("chatml")
    actor.says(TIDE)
    asked = {"model": "", "messages": ASKED, "tools": TOOLS, "tool_choice": "required"}
    (choice,) = actor.client.chat.completions.create(**asked, max_tokens=9).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert choice.message.content
    assert TIDE.startswith(choice.message.content)


@pytest.mark.parametrize("name", ["chatml", "qwen3"])
@pytest.mark.parametrize("stream", [False, True])
def test_with_a_schema_and_optional_tools_the_model_calls_or_answers(cast, name, stream):
    actor, options = cast(name), {"tools": TOOLS[:1], "response_format": Moon}
    actor.says(TIDE)
    (calling,) = parsed(actor, stream, **options)
    assert arguments_of(calling) == [Tide(port="Oslo", is_high=True)]

    (call,) = calling.message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "At noon"}
    actor.says('{"name": "answer_the_user", "arguments": {"phase": "full"}}')
    (answer,) = parsed(actor, stream, messages=[*ASKED, calling.message, result], **options)
    assert (answer.message.parsed, answer.finish_reason) == (Moon(phase="full"), "stop")
    assert not answer.message.tool_calls
    told = ("Look up the tide.", "phase", call.function.arguments, "At noon")
    assert [text for text in told if text not in actor.prompt] == []


@pytest.mark.parametrize(
    ("wanted", "text"),
    [
        ({"type": "array", "items": {"type": "number"}}, "[1.10, 1e999]"),
        ({"enum": ["Tromsø: {}"]}, '"Tromsø: {}"'),
        ({}, '{"a": 1}'),
        ({"type": "object", "properties": {}}, '{"a": 1}'),
    ],
)
def test_optional_tools_do_not_change_what_a_schema_allows(cast, wanted, text):
    actor, asked = cast("qwen3"), {"model": "", "messages": ASKED, "max_tokens": 99}
    actor.says(f'{{"name": "answer_the_user", "arguments": {text} }}')
    (choice,) = actor.client.chat.completions.create(**asked, **schema(wanted), tools=TOOLS).choices
    assert (choice.message.content, choice.finish_reason) == (text, "stop")


def test_a_tool_without_parameters_gets_no_arguments(cast):
    tools = [{"type": "function", "function": {"name": "now"}}]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 9, "seed": 0}
    create = cast("chatml").client.chat.completions.create
    choices = create(model="", messages=ASKED, tools=tools, n=4, **options).choices
    assert {one.message.tool_calls[0].function.arguments for one in choices} == {"{}"}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


BAD_TOOL = {"type": "function", "function": {"name": "a", "parameters": {"properties": {"b": 3}}}}


@pytest.mark.parametrize(
    ("options", "param"),
    [
        (schema({"type": "cat"}), "response_format"),
        (schema({"$ref": "#/$defs/gone"}), "response_format"),
        (schema(None), "response_format"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"tools": [BAD_TOOL], "tool_choice": "required"}, "tools"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools"),
        ({"tools": TOOLS, "tool_choice": BAD_TOOL}, "tool_choice"),
        ({"tools": TOOLS}, "tool_choice"),  # which this template cannot offer
    ],
)
def test_what_cannot_be_enforced_is_refused(cast, options, param):
    with pytest.raises(openai.BadRequestError) as raised:
        cast("chatml").client.chat.completions.create(model="", messages=ASKED, **options)
    assert raised.value.param == param


@pytest.mark.parametrize("use_responses_api", [False, True])
@pytest.mark.parametrize("method", ["json_schema", "json_mode", "function_calling"])
def test_langchains_structured_output(cast, method, use_responses_api):
    chat = pytest.importorskip("langchain_openai").ChatOpenAI
    actor = cast("chatml")
    if method == "json_mode":  # which sends no schema
        actor.says(json.dumps({"port": "Oslo", "is_high": True}))
    server = {"base_url": f"{actor.server.url}/v1", "api_key": "none", "max_retries": 0}
    model = chat(model=actor.server.models[0], use_responses_api=use_responses_api, **server)
    structured = model.with_structured_output(Tide, method=method)
    assert isinstance(whole := structured.invoke("When is the tide?"), Tide)
    assert list(structured.stream("When is the tide?"))[-1] == whole
