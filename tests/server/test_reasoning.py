"""Reasoning, template arguments and calls, on real templates and against transformers' prompts."""

import json

import openai
import pytest

from tunesmith.server import replies

ASKED = [{"role": "user", "content": "Ship it."}]
NULL = {"type": "null"}
PROPERTIES = {
    "zip": {"type": "string"},
    "boxes": {"anyOf": [{"type": "integer"}, NULL]},
    "rush": {"anyOf": [{"type": "boolean"}, NULL]},
    "extras": {"type": "array", "items": {"type": "string"}},
}
FUNCTION = {"name": "ship", "description": "Send it"}
FUNCTION["parameters"] = {"type": "object", "properties": PROPERTIES}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"boxes": 3, "extras": ["tea", "cake"], "rush": False, "zip": "02134"}
THOUGHTS = {
    "qwen3": "<think>\nIt is small.\n</think>\n\nDone.",
    "qwen3_5_think": "It is small.\n</think>\n\nDone.",
    "gemma4": "<|channel>thought\nIt is small.\n<channel|>Done.",
    "gptoss": "<|channel|>analysis<|message|>It is small.<|end|>"
    "<|start|>assistant<|channel|>final<|message|>Done.",
}


@pytest.fixture(autouse=True)
def an_event_for_each_token(monkeypatch):
    monkeypatch.setattr(replies, "_EVENT_SECONDS", 0)


def both_ways(actor, **options):
    """The choice of a whole response, and that of a streamed one."""
    completions, asked = actor.client.chat.completions, {"model": "", "messages": ASKED} | options
    with completions.stream(**asked) as stream:
        list(stream)
        return completions.create(**asked).choices + stream.current_completion_snapshot.choices


@pytest.mark.parametrize("name", THOUGHTS)
def test_reasoning_comes_apart_and_can_be_sent_back_even_if_cut(cast, name):
    actor = cast(name)
    actor.says(THOUGHTS[name])
    cut_at = len(actor.tokenizer.encode(THOUGHTS[name].partition(" small")[0]))
    for limit, wanted in (
        (99, ("It is small.", "Done.", "stop")),
        (cut_at, ("It is", "", "length")),
    ):
        for choice in (choices := both_ways(actor, max_tokens=limit)):
            message = choice.message
            assert (message.reasoning, message.content, choice.finish_reason) == wanted
            assert message.reasoning_content == message.reasoning
        chat = [*ASKED, choices[0].message, *ASKED]
        again = actor.client.chat.completions.create(model="", messages=chat)
        assert again.choices[0].message.content == "Done."
        assert 0 < again.usage.completion_tokens_details.reasoning_tokens <= len("It is small.")


@pytest.mark.parametrize("name", THOUGHTS)
def test_reasoning_may_come_before_json_and_before_a_forced_call(cast, name):
    actor, text = cast(name), json.dumps({"zip": "</think>"})
    actor.says(THOUGHTS[name].replace("Done.", text))
    for choice in both_ways(actor, response_format={"type": "json_object"}, max_tokens=200):
        assert (choice.message.reasoning, choice.message.content) == ("It is small.", text)
    actor.says(THOUGHTS[name].replace("Done.", f'{{"name": "ship", "arguments": {text}}}'))
    for choice in both_ways(actor, tools=TOOLS, tool_choice="required", max_tokens=200):
        (call,) = choice.message.tool_calls
        assert (choice.message.reasoning, call.function.arguments) == ("It is small.", text)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_nothink", "gemma4"])
def test_arguments_keep_their_types(cast, name):
    actor = cast(name)
    call = {"type": "function", "function": {"name": "ship", "arguments": ARGUMENTS}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call, call]}
    whole = actor.rendered([*ASKED, turn], tools=TOOLS, add_generation_prompt=False)
    opening = "<|tool_call>" if name == "gemma4" else "<tool_call>"
    actor.says(whole[whole.index(opening, whole.index("Ship it.")) :].removesuffix("<|im_end|>\n"))
    for options, count in (({}, 2), ({"parallel_tool_calls": False}, 1)):
        for choice in both_ways(actor, tools=TOOLS, **options):
            found = [one.function.arguments for one in choice.message.tool_calls]
            assert (found, choice.finish_reason) == ([json.dumps(ARGUMENTS)] * count, "tool_calls")


@pytest.mark.parametrize(
    ("name", "fields", "arguments"),
    [
        ("qwen3", {"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
        ("gptoss", {"reasoning_effort": "high"}, {"reasoning_effort": "high"}),
    ],
)
def test_the_template_gets_its_arguments(cast, name, fields, arguments):
    actor = cast(name)
    actor.client.chat.completions.create(model="", messages=ASKED, max_tokens=1, extra_body=fields)
    assert actor.prompt == actor.rendered(ASKED, **arguments) != actor.rendered(ASKED)


def test_a_last_answer_is_continued_only_on_request(cast):
    actor, begun = cast("chatml"), [*ASKED, {"role": "assistant", "content": "It is"}]

    def ask(messages, **fields):
        asked = {"model": "", "messages": messages, "max_tokens": 1}
        actor.client.chat.completions.create(**asked, extra_body=fields)
        return actor.prompt

    assert ask(begun) == actor.rendered(begun)
    flag = {"continue_final_message": True}
    assert ask(begun, **flag) == actor.rendered(begun, **flag)
    for messages, more in ((ASKED, {}), (begun, {"response_format": {"type": "json_object"}})):
        with pytest.raises(openai.BadRequestError, match="continued"):
            ask(messages, **flag, **more)
