import time

import pytest

import tunesmith
from tests import servers
from tests.data.remedies import trained
from tunesmith.errors import ConfigError, TeacherError
from tunesmith.teach import prompts
from tunesmith.teach.endpoint import KEY, Endpoint
from tunesmith.teach.writers import Order, written

ORDERS = [Order(prompts.for_reasking(f"Who is {n}?"), 20, 0.5, 0) for n in range(12)]


def trickle(handler, _):
    handler.send_response(200)
    handler.end_headers()
    for _ in range(100):
        handler.wfile.write(b" ")
        time.sleep(0.05)


MISHAPS = {
    "no reply in 0.5 seconds": lambda *_: time.sleep(1),
    "no reply in 0.5 sec": trickle,
    "connection failed": lambda handler, _: True,
    "answered 429": lambda handler, _: handler.send(429, {}),
    "answered 503 busy": lambda handler, _: handler.send(503, b"busy"),
    "not in OpenAI's format": lambda handler, _: handler.send(200, b"<html>"),
    "not in OpenAI": lambda handler, _: handler.send(200, {"choices": []}),
    "not in": lambda handler, _: handler.send(200, {"choices": [{"message": {"content": None}}]}),
    "over 1 MiB": lambda handler, _: handler.send(200, b" " * 2**21),
}


@pytest.mark.parametrize("problem", MISHAPS)
def test_a_mishap_is_tried_again_and_named_if_it_lasts(server, problem):
    writer = Endpoint(server.url, None, timeout=0.5)
    server.mishap = lambda handler, number: number == 1 and MISHAPS[problem](handler, number)
    assert written(writer, ORDERS[:1], "") == ["What, if you can, who is 0?"]
    assert len(server.seen) == 2
    server.mishap = MISHAPS[problem]
    with pytest.raises(TeacherError, match=f"3 times in a row: .*{problem}"):
        written(writer, ORDERS[1:2], "")


def test_a_longer_wait_that_the_server_asks_for_is_kept(server, monkeypatch):
    writer, waits = Endpoint(server.url, None, 10), []
    monkeypatch.setattr(writer, "_sleep", waits.append)
    server.mishap = lambda handler, number: (
        number < 3 and handler.send(429, {}, **{"Retry-After": 7} if number == 1 else {})
    )
    written(writer, ORDERS[:1], "")
    assert waits == [7, 0.01]


def test_a_second_try_asks_only_for_what_is_missing(server):
    writer = Endpoint(server.url, None, 10)
    server.mishap = lambda handler, number: (
        number > 8 and (time.sleep(0.3) or handler.send(400, {}))
    )
    with pytest.raises(TeacherError, match="answered 400"):
        written(writer, ORDERS, "")
    server.mishap, server.seen = lambda *_: False, []
    assert [reply[-3:] for reply in written(writer, ORDERS, "")] == [
        f" {n}?"[-3:] for n in range(12)
    ]
    assert len(server.seen) == 4


def test_only_its_own_key_is_sent_and_it_is_never_shown(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-host")
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{servers.free_port()}")
    writer = Endpoint(server.url.removesuffix("/v1"), "any", 10)
    written(writer, ORDERS[:1], "")
    monkeypatch.setenv(KEY, "sesame")
    server.mishap = lambda handler, _: handler.send(401, b"sesame is wrong")
    with pytest.raises(TeacherError, match=KEY) as caught:
        written(writer, ORDERS[1:2], "")
    assert "sesame" not in str(caught.value)
    assert [seen["key"] for seen in server.seen] == [None, "Bearer sesame"]


def test_a_redirect_is_not_followed(server):
    server.mishap = lambda handler, _: handler.send(307, {}, Location=f"{server.url}/elsewhere")
    with pytest.raises(TeacherError, match="answered 307"):
        written(Endpoint(server.url, None, 10), ORDERS[:1], "")
    assert [seen["path"] for seen in server.seen] == ["/v1/chat/completions"]


def test_one_of_several_models_must_be_named(server):
    server.models = ["small", "large"]
    with pytest.raises(ConfigError, match="2 models: small, large"):
        Endpoint(server.url, None, 10)
    with pytest.raises(ConfigError, match="not a plain URL"):
        Endpoint(server.url.replace("//", "//me:word@"), None, 10)


def test_a_server_writes_the_answers_that_are_distilled_and_sees_the_teachers_context(
    server, train
):
    reply = {"choices": [{"message": {"content": "sea"}, "finish_reason": "stop"}]}
    server.mishap = lambda handler, _: handler.send(200, reply) or True
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "moon"}]
    rows = [{"prompt": [*history, {"role": "user", "content": "Q"}], "teacher_context": "Known."}]
    run = train(rows=rows, teacher=server.url, max_steps=1)
    assert server.seen[0]["messages"][0]["content"] == "Known.\n\nHi"
    found = tunesmith.inspect(run, run.path / "lessons/answers-1.jsonl", objective="distill")
    assert trained(found) == ["sea$"]
    assert "Known" not in "".join(found.examples[0].pieces)
