import time

import pytest

import tunesmith
from tests import servers
from tests.data.remedies import trained
from tunesmith.config.objectives import TeacherOptions
from tunesmith.errors import ConfigError, TeacherError
from tunesmith.teach import endpoint, prompts
from tunesmith.teach.endpoint import KEY, WAITS, Endpoint
from tunesmith.teach.writers import Order, written

ORDERS = [Order(prompts.for_reasking(f"Who is {n}?"), 20, 0.5, 0) for n in range(12)]


def endpoint_at(url, **options):
    return Endpoint(TeacherOptions.parse({"teacher": url, "teacher_timeout": 10} | options))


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
    "over 1 MiB": lambda handler, _: handler.send(200, b" " * 2**21),
}


@pytest.mark.parametrize("problem", MISHAPS)
def test_a_mishap_is_tried_again_and_named_if_it_lasts(server, problem):
    writer = endpoint_at(server.url, teacher_timeout=0.5)
    server.mishap = lambda handler, number: number == 1 and MISHAPS[problem](handler, number)
    assert written(writer, ORDERS[:1], "") == ["What, if you can, who is 0?"]
    assert len(server.seen) == 2
    server.mishap = MISHAPS[problem]
    with pytest.raises(TeacherError, match=f"3 times in a row: .*{problem}"):
        written(writer, ORDERS[1:2], "")


def test_a_longer_wait_that_the_server_asks_for_is_kept(server, monkeypatch):
    writer, waits = endpoint_at(server.url), []
    monkeypatch.setattr(writer, "_sleep", waits.append)
    server.mishap = lambda handler, number: (
        number < 3 and handler.send(429, {}, **{"Retry-After": 7} if number == 1 else {})
    )
    written(writer, ORDERS[:1], "")
    assert waits == [7, 0.01]


def test_a_rate_limit_that_lasts_a_minute_is_outlasted(server, monkeypatch):
    monkeypatch.setattr(endpoint, "WAITS", WAITS)
    writer, waits = endpoint_at(server.url), []
    monkeypatch.setattr(writer, "_sleep", waits.append)
    server.mishap = lambda handler, _: sum(waits) <= 60 and handler.send(429, {})
    assert written(writer, ORDERS[:1], "") == ["What, if you can, who is 0?"]


def gpt_5_refuses(request):
    if "max_tokens" in request:
        said = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        return {"error": {"message": said, "param": "max_tokens"}}
    name = next((name for name in ("temperature", "top_p") if name in request), None)
    return name and {"error": {"message": f"Unsupported value: '{name}'", "param": name}}


def gemini_refuses(request):
    said = 'Invalid JSON payload received. Unknown name "seed": Cannot find field.'
    return "seed" in request and [{"error": {"code": 400, "message": said}}]


@pytest.mark.parametrize(
    ("refuses", "accepted"),
    [
        (gpt_5_refuses, {"max_completion_tokens": 20, "seed": 0}),
        (gemini_refuses, {"max_tokens": 20, "temperature": 0.5, "top_p": 0.95}),
    ],
)
def test_the_fields_that_a_server_refuses_are_learned_once(server, refuses, accepted):
    server.mishap = lambda handler, n: (no := refuses(server.seen[n - 1])) and handler.send(400, no)
    writer = endpoint_at(server.url)
    assert all("who is" in reply for reply in written(writer, ORDERS[:8], ""))
    server.seen.clear()
    written(writer, ORDERS[8:9], "")
    (sent,) = server.seen
    assert {k: sent[k] for k in sent.keys() - {"model", "messages", "key", "path"}} == accepted


def test_the_users_fields_are_sent_as_they_are_and_never_dropped(server):
    extra = {"reasoning_effort": "low", "top_p": None, "max_completion_tokens": 99}
    written(endpoint_at(server.url), ORDERS[:1], "")
    written(endpoint_at(server.url, teacher_extra_body=extra), ORDERS[:1], "")
    plain, sent = server.seen  # other fields may give other replies, so none was reused
    assert plain.keys() - sent.keys() == {"top_p", "max_tokens"}
    assert (sent["reasoning_effort"], sent["max_completion_tokens"]) == ("low", 99)

    server.mishap = lambda handler, n: handler.send(400, gemini_refuses(server.seen[n - 1]))
    with pytest.raises(TeacherError, match="Unknown name"):
        written(endpoint_at(server.url, teacher_extra_body='{"seed": 1}'), ORDERS[:1], "")
    for wrong in ("[1]", "{seed: 1}"):
        with pytest.raises(ConfigError, match="teacher_extra_body cannot be"):
            endpoint_at(server.url, teacher_extra_body=wrong)


def test_a_reasoning_model_gets_room_and_a_reply_with_no_content_ends_nothing(server):
    def reasons(handler, number):
        request = server.seen[number - 1]
        is_cut, is_refused = request["max_tokens"] < 1000, "is 3?" in str(request)
        message = {"content": None, "reasoning": "Hm"}
        choice = {"message": message, "finish_reason": "length" if is_cut else "content_filter"}
        return (is_cut or is_refused) and handler.send(200, {"choices": [choice]})

    server.mishap = reasons
    replies = written(endpoint_at(server.url), ORDERS, "")
    assert [n for n, reply in enumerate(replies) if "who is" not in reply] == [3]


def test_a_second_try_asks_only_for_what_is_missing(server):
    writer = endpoint_at(server.url)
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
    writer = endpoint_at(server.url.removesuffix("/v1"), teacher_model="any")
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
        written(endpoint_at(server.url), ORDERS[:1], "")
    assert [seen["path"] for seen in server.seen] == ["/v1/chat/completions"]


def test_one_of_several_models_must_be_named(server):
    server.models = ["small", "large"]
    with pytest.raises(ConfigError, match="2 models: small, large"):
        endpoint_at(server.url)
    with pytest.raises(ConfigError, match="not a plain URL"):
        endpoint_at(server.url.replace("//", "//me:word@"))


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
