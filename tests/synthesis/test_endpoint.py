import json
import threading
import time
from types import SimpleNamespace

import pytest
from openai._constants import INITIAL_RETRY_DELAY

import tunesmith
from tests import keys, servers
from tests.data.remedies import trained
from tunesmith.config.objective import TEACHER_KEY, TeacherOptions
from tunesmith.errors import ConfigError, TeacherError
from tunesmith.synthesis import endpoint, prompts
from tunesmith.synthesis.endpoint import RETRIES, Endpoint
from tunesmith.synthesis.writers import Order, written

ORDERS = [Order(prompts.for_reasking(f"Who is {n}?"), 20, 0.5, 0) for n in range(12)]


def endpoint_at(url, **options):
    return Endpoint(TeacherOptions.parse({"teacher": url, "teacher_timeout": 10} | options))


def completion(content, ending="stop", **fields):
    return {"choices": [{"message": {"content": content, **fields}, "finish_reason": ending}]}


@pytest.fixture
def waits(monkeypatch):
    """The client's waits before it tries again, which take no time here."""
    found = []
    monkeypatch.setattr("openai._base_client.time", SimpleNamespace(**vars(time)))
    monkeypatch.setattr("openai._base_client.time.sleep", found.append)
    return found


MISHAPS = {
    "no reply in time": lambda *_: time.sleep(1),
    "connection failed": lambda handler, _: True,
    "answered 429": lambda handler, _: handler.send(429, {}),
    "answered 503. busy": lambda handler, _: handler.send(503, b"busy"),
}


@pytest.mark.parametrize("problem", MISHAPS)
def test_a_mishap_is_tried_again_and_named_if_it_lasts(server, problem):
    writer = endpoint_at(server.url, teacher_timeout=0.5)
    server.mishap = lambda handler, number: number == 1 and MISHAPS[problem](handler, number)
    assert written(writer, ORDERS[:1], "") == ["What, if you can, who is 0?"]
    assert len(server.seen) == 2
    server.mishap = MISHAPS[problem]
    with pytest.raises(TeacherError, match=problem):
        written(writer, ORDERS[1:2], "")


def test_a_longer_wait_that_the_server_asks_for_is_kept(server, waits, told):
    server.mishap = lambda handler, n: n == 1 and handler.send(429, {}, **{"Retry-After": 7})
    written(endpoint_at(server.url), ORDERS[:1], "")
    assert waits == [pytest.approx(7, abs=1)]
    assert "status 429. Trying again in" in told.text


def test_a_rate_limit_that_lasts_a_minute_is_outlasted(server, waits, monkeypatch):
    monkeypatch.setattr(endpoint, "RETRIES", RETRIES)
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", INITIAL_RETRY_DELAY)
    server.mishap = lambda handler, _: sum(waits) <= 60 and handler.send(429, {})
    assert written(endpoint_at(server.url), ORDERS[:1], "") == ["What, if you can, who is 0?"]


def test_as_many_requests_as_asked_for_are_sent_at_once(server):
    together = threading.Barrier(len(ORDERS), timeout=30)
    server.mishap = lambda *_: together.wait() < 0
    replies = written(endpoint_at(server.url, teacher_concurrency=len(ORDERS)), ORDERS, "")
    assert len(replies) == len(server.seen) == len(ORDERS)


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
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "for-another-host")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: for-another-host")
    headers = []
    server.mishap = lambda handler, _: headers.append(str(handler.headers))
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{servers.free_port()}")
    writer = endpoint_at(server.url.removesuffix("/v1"), teacher_model="any")
    written(writer, ORDERS[:1], "")
    monkeypatch.setenv(TEACHER_KEY, "sesame")
    server.mishap = lambda handler, _: handler.send(401, b"sesame is wrong")
    with pytest.raises(TeacherError, match=TEACHER_KEY) as caught:
        written(endpoint_at(server.url), ORDERS[1:2], "")
    assert "sesame" not in str(caught.value)
    assert "for-another-host" not in headers[0]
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


@pytest.mark.parametrize("form", ["me:{}@HOST", ":{}@HOST", "HOST?key={}", "HOST/{}"])
def test_credentials_in_the_url_are_neither_shown_nor_stored(server, train, told, tmp_path, form):
    key = keys.key("github")
    url = "http://" + form.format(key).replace("HOST", server.url.removeprefix("http://"))
    with pytest.raises(ConfigError, match="not a plain URL") as caught:
        train(rows=[{"prompt": "Q"}], teacher=url)
    assert key not in str(caught.value) + told.text
    assert not any(key.encode() in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())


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


MENDED = {
    "fenced": (completion('```json\n{"a": 1}\n```'), '{"a": 1}'),
    "closed": (completion("Let me see.</think>\n\nsea"), "sea"),
    "thought": (completion("<think>Hm.</think>sea"), "sea"),
    "parts": (completion([{"type": "thinking"}, {"type": "text", "text": "sea"}]), "sea"),
}
SOUND = [
    "```\nx = 1\n```",
    "I'm sorry to hear it.",
    "I can't help but smile.",
    "Use <think></think>",
]
LEFT_OUT = {
    "filtered": (200, completion("The first ha", "content_filter")),
    "failed": (200, completion("The first ha", "error")),
    "refusal": (200, completion("No.", refusal="No.")),
    "sorry": (200, completion("I\u2019m sorry, but I can\u2019t help with that.")),
    "blocked": (400, {"error": {"code": "content_filter"}}),
    "risky": (400, {"error": {"message": "Content Exists Risk"}}),
    "garbled": (200, b"<html>"),
}


def answering(server, replies):
    """Have the server give each prompt its status and body, and return rows of those prompts."""
    usual = (200, completion("OK"))
    server.mishap = lambda handler, number: handler.send(
        *replies.get(server.seen[number - 1]["messages"][-1]["content"], usual)
    )
    return [{"prompt": prompt} for prompt in replies]


def answers_of(run):
    lines = (run.path / "lessons/answers-1.jsonl").read_text().splitlines()
    return [json.loads(line)["messages"][-1]["content"] for line in lines]


def test_bad_replies_are_mended_or_left_out_and_counted(server, train, told):
    replies = LEFT_OUT | {prompt: (200, body) for prompt, (body, _) in MENDED.items()}
    replies |= {f"Q{n}": (200, completion(text)) for n, text in enumerate(SOUND)}
    run = train(rows=answering(server, replies), teacher=server.url, max_steps=1, max_length=128)
    assert answers_of(run) == [answer for _, answer in MENDED.values()] + SOUND
    assert "7 of 15 answers" in told.text
    assert "row 1: the server ended it with `content_filter`" in told.text
    assert "row 4: the teacher declined" in told.text


def test_a_run_stops_if_most_answers_are_left_out_unless_they_were_asked_for(server, train):
    rows = answering(
        server, dict.fromkeys("AB", LEFT_OUT["sorry"]) | {"C": (200, completion("OK"))}
    )
    options = {"teacher": server.url, "max_steps": 1, "max_length": 128}
    with pytest.raises(TeacherError, match=r"(?s)2 of 3 answers.*--max-broken 1"):
        train(rows=rows, **options)
    assert answers_of(train("rest", rows=rows, max_broken=1, **options)) == ["OK"]
    assert len(answers_of(train("all", rows=rows, system="Refuse riddles.", **options))) == 3


def test_no_secret_reaches_the_server_or_its_cached_replies(server, train, tmp_path):
    asked, context, system = map(keys.key, ("hugging face", "google", "github"))
    server.mishap = lambda handler, n: handler.send(200, completion(str(server.seen[n - 1])[:150]))
    rows = [{"prompt": f"Is {asked} valid?", "teacher_context": f"Ours is {context}."}]
    train(rows=rows, teacher=server.url, system=f"Use {system}", max_steps=1, max_length=512)
    assert [turn["content"] for turn in server.seen[0]["messages"]] == [
        "Use [removed]",
        "Ours is [removed].\n\nIs [removed] valid?",
    ]
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert not any(key.encode() in stored for key in (asked, context, system))
