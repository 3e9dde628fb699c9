"""The official client against a real server. Replies are checked against stock PEFT."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import openai
import pytest
import requests
import torch
from peft import PeftModel
from transformers import AutoTokenizer

import tunesmith
from tests import tiny
from tunesmith.errors import ConfigError
from tunesmith.inference.decoding import Decoder
from tunesmith.inference.generator import Generator, StockGenerator
from tunesmith.models.sources import Target

EXACT = {"precision": "fp32", "device": "cpu", "block": False, "port": 0}
QUESTIONS = [row["question"] for row in tiny.questions(6)]


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def expected(runs, llama):
    tokenizer = AutoTokenizer.from_pretrained(llama)
    models = {
        run.path.name: PeftModel.from_pretrained(tiny.load_stock(llama), run.path / "adapter")
        for run in runs
    } | {llama.name: tiny.load_stock(llama)}

    @cache
    def reply(name, question, limit=10):
        system = [{"role": "system", "content": "Be brief."}] * (name != "second")
        chat = system + user(question)
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        stops = [tokenizer.encode("<|im_end|>")[-1], tokenizer.eos_token_id]
        found = models[name].generate(torch.tensor([ids]), max_new_tokens=limit, eos_token_id=stops)
        new = found[0, len(ids) :].tolist()
        return tokenizer.decode([id_ for id_ in new if id_ not in stops]), len(ids), len(new)

    return reply


@pytest.fixture
def slowly(monkeypatch):
    """Makes each step take a while, and notes its rows' positions."""
    steps, decode = [], Decoder.logits

    def noted(decoder, forward, rows):
        steps.append([row.position for row in rows])
        time.sleep(0.01)
        return decode(decoder, forward, rows)

    monkeypatch.setattr(Decoder, "logits", noted)
    return steps


def ask(client, model, question, **options):
    options = {"max_tokens": 10} | options
    return client.chat.completions.create(model=model, messages=user(question), **options)


def test_models_are_listed_with_their_base(client, llama):
    assert [model.id for model in client.models.list()] == ["first", "second", llama.name]
    assert client.models.retrieve("first").parent == llama.name


def test_adapters_share_one_copy_of_the_base(runs, monkeypatch):
    placed, place = [], Target.place
    monkeypatch.setattr(Target, "place", lambda *args: placed.append(1) or place(*args))
    with tunesmith.serve(runs, **EXACT) as server:
        assert (len(server.models), len(placed)) == (3, 1)


def test_a_reply_is_the_same_whole_and_streamed(client, expected):
    text, prompt_tokens, new_tokens = expected("first", QUESTIONS[0])
    whole = ask(client, "first", QUESTIONS[0])
    assert whole.choices[0].message.content == text
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (prompt_tokens, new_tokens)
    *chunks, last = ask(
        client, "first", QUESTIONS[0], stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == prompt_tokens - 1


def test_requests_join_a_running_batch_and_keep_their_replies(server, client, expected, slowly):
    asked = [(name, question) for question in QUESTIONS for name in server.models]
    wanted = [expected(*one, 24)[0] for one in asked]
    assert len(set(wanted[:3])) == 3

    def after_a_while(number):
        time.sleep(0.02 * number)
        return ask(client, *asked[number], max_tokens=24).choices[0].message.content

    with ThreadPoolExecutor(len(asked)) as pool:
        assert list(pool.map(after_a_while, range(len(asked)))) == wanted
    assert any(len(set(positions)) > 1 for positions in slowly)
    assert max(map(len, slowly)) <= 8


@pytest.mark.parametrize("family", ["gpt2", "lfm2"])
def test_other_kinds_of_model_are_served(family, tmp_path, connect, monkeypatch):
    """A hybrid has a state for each row, and a model with no KV cache of ours goes alone."""
    if family == "gpt2":
        monkeypatch.setattr(Generator, "of", lambda forward, *_: StockGenerator(forward))
    model = tunesmith.load(tiny.save_model(tmp_path, family), precision="fp32")
    wanted = [model.generate(question, max_new_tokens=10) for question in QUESTIONS]
    with tunesmith.serve(model, **EXACT) as server, ThreadPoolExecutor(6) as pool:
        found = pool.map(lambda text: ask(connect(server), tmp_path.name, text), QUESTIONS)
        assert [one.choices[0].message.content for one in found] == wanted


def test_completions_continue_text_up_to_a_stop_string(client, llama):
    raw = tunesmith.load(llama, precision="fp32").generate(
        ["The", "sea"], raw=True, max_new_tokens=12
    )
    options = {"model": llama.name, "max_tokens": 12}
    assert [
        c.text for c in client.completions.create(prompt=["The", "sea"], **options).choices
    ] == raw
    stop = raw[0][5:8]
    chunks = list(client.completions.create(prompt="The", stop=stop, stream=True, **options))
    assert "".join(chunk.choices[0].text for chunk in chunks) == raw[0].partition(stop)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_a_seed_repeats_several_different_replies(client):
    once, again = (ask(client, "first", "Hi", n=3, temperature=2, seed=-1) for _ in range(2))
    assert once.choices == again.choices
    assert len({choice.message.content for choice in once.choices}) == 3


def test_a_trained_tool_call_comes_back_as_one(tmp_path, connect):
    llama = tiny.save_model(tmp_path / "llama", max_position_embeddings=1024)
    schema = {"type": "object", "properties": {"port": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "tide", "parameters": schema}}]
    call = {"id": "a", "type": "function"}
    call["function"] = {"name": "tide", "arguments": '{"port": "Oslo"}'}
    chat = [*user("Tide?"), {"role": "assistant", "tool_calls": [call]}]
    chat += [{"role": "tool", "tool_call_id": "a", "content": "high"}]
    row = {"messages": [*chat, {"role": "assistant", "content": "It is high."}], "tools": tools}
    options = {"method": "full", "max_steps": 120, "learning_rate": 0.01, "samples": 0}
    run = tunesmith.train(llama, [row], output=tmp_path / "run", chat_template="builtin", **options)
    with tunesmith.serve(run, base=False, **EXACT) as server:
        completions, asked = connect(server).chat.completions, {"model": "run", "tools": tools}
        (whole,) = completions.create(messages=chat[:1], **asked).choices
        with completions.stream(messages=chat[:1], **asked) as stream:
            (streamed,) = stream.get_final_completion().choices
        for choice in (whole, streamed):
            (made,) = choice.message.tool_calls
            assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
            assert (made.function.name, json.loads(made.function.arguments)) == (
                "tide",
                {"port": "Oslo"},
            )
        answered = [
            chat[0],
            whole.message,
            chat[2] | {"tool_call_id": whole.message.tool_calls[0].id},
        ]
        assert (
            completions.create(messages=answered, **asked).choices[0].message.content
            == "It is high."
        )


@pytest.mark.parametrize(
    ("change", "error", "field", "value"),
    [
        ({"model": "third"}, openai.NotFoundError, "code", "model_not_found"),
        ({"temperature": -1}, openai.BadRequestError, "param", "temperature"),
        ({"modalities": ["audio"]}, openai.BadRequestError, "code", "unsupported_parameter"),
        ({"extra_body": {"guided_json": {}}}, openai.BadRequestError, "param", "guided_json"),
        ({"top_logprobs": 21}, openai.BadRequestError, "param", "top_logprobs"),
        ({"logit_bias": {"-1": 5}}, openai.BadRequestError, "param", "logit_bias"),
        ({"logit_bias": {"448": 5}}, openai.BadRequestError, "param", "logit_bias"),
        ({"tool_choice": "required"}, openai.BadRequestError, "param", "tool_choice"),
        ({"messages": [{"role": "cat"}]}, openai.BadRequestError, "param", "messages"),
        (
            {"messages": user("a " * 9000)},
            openai.BadRequestError,
            "code",
            "context_length_exceeded",
        ),
        ({"messages": user("a" * 2**20)}, openai.APIStatusError, "status_code", 413),
    ],
)
def test_errors_have_openais_form(client, change, error, field, value):
    with pytest.raises(error) as raised:
        client.chat.completions.create(**{"model": "first", "messages": user("Hi")} | change)
    assert getattr(raised.value, field) == value
    assert raised.value.type == "invalid_request_error"


@pytest.mark.parametrize("stream", [True, False])
def test_a_dropped_request_stops_being_written(server, llama, slowly, stream):
    body = {"model": llama.name, "prompt": "The", "max_tokens": 200, "stream": stream}
    assert tunesmith.load(llama).generate("The", raw=True, max_new_tokens=200).stopped is False
    slowly.clear()
    try:
        requests.post(f"{server.url}/v1/completions", json=body, stream=True, timeout=0.2).close()
    except requests.Timeout:
        assert not stream
    steps = None
    while steps != len(slowly):
        steps = len(slowly)
        time.sleep(0.3)
    assert steps < 150


def test_a_failed_step_fails_only_its_requests(client, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "logits", lambda *_: torch.empty(2**60))
        with pytest.raises(openai.InternalServerError):
            ask(client, "first", QUESTIONS[0])
        with pytest.raises(openai.APIError, match="The model has failed"):
            list(ask(client, "first", QUESTIONS[0], stream=True))
        with pytest.raises(openai.APIError, match="The model has failed"):
            list(client.responses.create(model="first", input=QUESTIONS[0], stream=True))
    found = ask(client, "first", QUESTIONS[0]).choices[0].message.content
    assert found == expected("first", QUESTIONS[0])[0]


def test_a_full_queue_gives_a_429(llama, connect, monkeypatch):
    began, may_go_on, decode = threading.Event(), threading.Event(), Decoder.logits
    monkeypatch.setattr(
        Decoder, "logits", lambda *a: began.set() or (may_go_on.wait(30) and decode(*a))
    )
    with tunesmith.serve(llama, max_batch=1, max_queue=1, **EXACT) as server:
        client = connect(server)
        first = ask(client, llama.name, "Hi", stream=True)
        assert began.wait(30)
        second = ask(client, llama.name, "Hi", stream=True)
        with pytest.raises(openai.RateLimitError):
            ask(client, llama.name, "Hi")
        may_go_on.set()
        assert list(first)[-1].choices == list(second)[-1].choices


def test_other_hosts_and_origins_are_refused(server):
    def status(**headers):
        return requests.get(f"{server.url}/v1/models", headers=headers).status_code

    assert status(Origin=server.url) == status(Host="localhost:1") == status(Host="[::1]:1") == 200
    assert status(Origin="http://example.invalid") == status(Origin="null") == 403
    assert status(Host="example.invalid") == status(Host="[") == 403


def test_only_loopback_goes_without_a_key(runs, connect, monkeypatch):
    with pytest.raises(ConfigError, match="TUNESMITH_API_KEY"):
        tunesmith.serve(runs, host="0.0.0.0", **EXACT)
    monkeypatch.setenv("TUNESMITH_API_KEY", "secret")
    with tunesmith.serve(runs[0], **EXACT) as server:
        with pytest.raises(openai.AuthenticationError):
            connect(server, "guess").models.list()
        assert requests.get(f"{server.url}/health").json() == {"status": "ok"}
        assert requests.post(f"{server.url}/v1/responses", json={"input": "Hi"}).status_code == 401
        report = connect(server, "secret").models.retrieve("first").report
        assert "training report" in requests.get(f"{server.url}/{report}").text
        assert requests.get(f"{server.url}/reports/first").status_code == 404
        with pytest.raises(ConfigError, match="--port"):
            tunesmith.serve(runs, **EXACT | {"port": int(server.url.rpartition(":")[2])})
