"""`/v1/responses` through OpenAI's client, against the chat route and transformers' prompts."""

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.test_structure import ASKED, TIDE, Tide
from tunesmith.server import replies

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}}
FUNCTION = {"name": "Tide", "description": "Look it up", "parameters": PARAMETERS}
TOOLS = [{"type": "function", **FUNCTION}]
CALL = f"<tool_call>\n{TIDE}\n</tool_call>"


def test_a_response_is_the_chats_reply(client):
    options = {"model": "second", "temperature": 1}
    chat = [{"role": "system", "content": "Be kind."}, *ASKED]
    wanted = client.chat.completions.create(messages=chat, max_tokens=9, seed=3, **options)
    found = client.responses.create(
        input=ASKED[0]["content"],
        instructions="Be kind.",
        max_output_tokens=9,
        extra_body={"seed": 3},
        **options,
    )
    assert found.output_text == wanted.choices[0].message.content
    assert (found.status, found.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (found.usage.input_tokens, found.usage.output_tokens) == (wanted.usage.prompt_tokens, 9)
    Response.model_validate(found.to_dict())


def test_items_go_back_as_the_turns_that_they_were(cast):
    actor = cast("qwen3")
    actor.says(f"<think>\nLook.\n</think>\n\nWait.\n{CALL}\n{CALL}")
    asked = [{"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]}, *ASKED]
    options = {"tools": TOOLS, "instructions": "Be brief."}
    output = actor.client.responses.create(input=asked, **options).output
    assert [item.type for item in output] == ["reasoning", "message", *["function_call"] * 2]

    outputs = {
        output[3].call_id: "low",
        output[2].call_id: [{"type": "input_text", "text": "high"}],
    }
    results = [
        {"type": "function_call_output", "call_id": id_, "output": one}
        for id_, one in outputs.items()
    ]
    actor.client.responses.create(input=[*asked, *output, *results], **options)
    call = {"function": {"name": "Tide", "arguments": output[2].arguments}}
    turn = {"content": "Wait.", "reasoning_content": "Look.", "tool_calls": [call, call]}
    chat = [{"role": "system", "content": "Be brief.\n\nBe kind."}, *ASKED]
    chat += [{"role": "assistant", **turn}]
    chat += [{"role": "tool", "content": text} for text in ("high", "low")]
    assert actor.prompt == actor.rendered(chat, tools=[{"type": "function", "function": FUNCTION}])


def test_consecutive_answers_are_not_run_together(cast):
    actor = cast("chatml")
    answers = [{"role": "assistant", "content": text} for text in ("Wait.", "At noon.")]
    actor.client.responses.create(input=[*ASKED, *answers, *ASKED], max_output_tokens=1)
    joined = {"role": "assistant", "content": "Wait.\n\nAt noon."}
    assert actor.prompt == actor.rendered([*ASKED, joined, *ASKED])


def test_streamed_events_have_openais_types_and_add_up_to_the_response(cast, monkeypatch):
    monkeypatch.setattr(replies, "_EVENT_SECONDS", 0)
    actor = cast("qwen3")
    actor.says(f"<think>\nLook it up.\n</think>\n\nWait a bit.\n{CALL}")
    events = list(actor.client.responses.create(input=ASKED, tools=TOOLS, stream=True))
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    texts = ["", "", ""]
    for event in events:
        if event.type.endswith(".delta"):
            texts[event.output_index] += event.delta
    thought, message, call = events[-1].response.output
    assert texts == [thought.content[0].text, message.content[0].text, call.arguments]
    assert texts == ["Look it up.", "Wait a bit.", '{"port": "Oslo", "is_high": true}']
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert (done, events[-1].type) == (events[-1].response.output, "response.completed")


def test_the_client_parses_text_and_forced_calls(cast):
    responses = cast("chatml").client.responses
    whole = responses.parse(input=ASKED, text_format=Tide).output_parsed
    assert isinstance(whole, Tide)
    with responses.stream(model="", input=ASKED, text_format=Tide) as stream:
        assert stream.get_final_response().output_parsed == whole
    forced = {"type": "function", "name": "Tide"}
    tools = [openai.pydantic_function_tool(Tide)]
    with responses.stream(model="", input=ASKED, tools=tools, tool_choice=forced) as stream:
        (call,) = stream.get_final_response().output
    assert isinstance(call.parsed_arguments, Tide)


def test_the_reasoning_effort_reaches_the_template(cast):
    actor = cast("gptoss")
    actor.client.responses.create(input=ASKED, reasoning={"effort": "low"}, max_output_tokens=1)
    assert actor.prompt == actor.rendered(ASKED, reasoning_effort="low")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"previous_response_id": "resp_1"}, "stores no responses"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "stores no responses"),
        ({"input": [{"type": "web_search_call"}]}, "web_search_call"),
        ({"input": [{"type": "function_call_output", "output": "a"}]}, "does not follow a call"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": [{"role": ["user"]}] * 2}, "role"),
        ({"tools": [{"type": "web_search"}]}, "type `function`"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs a `schema`"),
        ({"background": True}, "background"),
    ],
)
def test_what_is_not_offered_is_refused(client, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        client.responses.create(**{"input": "Hi"} | options)
