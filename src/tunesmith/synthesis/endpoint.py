"""A teacher model behind an OpenAI-compatible URL, the only host that a document is sent to."""

import json
import logging
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import openai

from tunesmith import progress
from tunesmith.config.objective import TEACHER_KEY, TeacherOptions, is_a_url
from tunesmith.data.chat.parsing import without_reasoning
from tunesmith.data.formats.content import Message
from tunesmith.data.secrets.scanner import find_secrets
from tunesmith.errors import ConfigError, TeacherError
from tunesmith.inference.prompts import Reply
from tunesmith.synthesis.writers import DECLINED, TOP_P, NoReply, Order

log = logging.getLogger(__name__)

RETRIES = 14  # the client's waits then add up to over a minute, which outlasts a rate limit

_NOTICEABLE_WAIT = 6  # seconds
_HEADERS = {"host", "accept", "accept-encoding", "content-type", "content-length", "user-agent"}
_BAD_REQUEST = {400, 403, 413, 422}
_ABOUT_THE_PROMPT = re.compile(
    r"content.?(?:filter|policy|management)|moderation|flagged|invalid_prompt"
    r"|context.(?:length|size|window)",
    re.IGNORECASE,
)
_HARMLESS = (Message("user", "Say OK."),)
# The values of `finish_reason`. With any other, such as `content_filter`, the text is not whole.
_STOPPED = {"stop", "eos", "eos_token", "stop_sequence", "end_turn", "complete"}
_CUT = {"length", "model_length", "max_tokens"}
_AGAIN = "What it has written so far is kept, so run the command again."
_FIELDS = "Check --teacher-model. --teacher-extra-body sets a field, or with null leaves it out."
_REMEDIES = {
    **dict.fromkeys((400, 422), _FIELDS),
    **dict.fromkeys((401, 403), f"Put its key in the environment variable {TEACHER_KEY}."),
    **dict.fromkeys(range(300, 400), "Give --teacher the new URL. No redirect is followed."),
    404: "Check the URL, which usually ends in /v1, and --teacher-model.",
    429: f"Lower --teacher-concurrency, or check the account's quota. {_AGAIN}",
}


Body = dict[str, Any]

REASONING_TOKENS = 4096

# A field that a server may refuse, and what takes its place. GPT-5 refuses all but `seed`, which
# Gemini refuses.
_REPLACEMENTS = {
    "max_tokens": "max_completion_tokens",
    "seed": None,
    "top_p": None,
    "temperature": None,
}


class RequestBodies:
    """Makes each request's body, and learns from the server's replies what to change in the next.

    The user's `extra` fields are sent as they are, whatever the server says of them.
    """

    def __init__(self, model: str, extra: Mapping[str, Any]) -> None:
        self._model, self._extra = model, extra
        self._refused = {name for name, instead in _REPLACEMENTS.items() if instead in extra}
        self._reasoning_tokens = 0
        self._lock = threading.Lock()

    def of(self, order: Order) -> Body:
        """The body that asks for `order`."""
        usual = {
            "model": self._model,
            "messages": [{"role": turn.role, "content": turn.content} for turn in order.prompt],
            "max_tokens": order.tokens + self._reasoning_tokens,
            "temperature": order.temperature,
            "top_p": TOP_P,
            "seed": order.seed,
        }
        names = {name: _REPLACEMENTS[name] if name in self._refused else name for name in usual}
        body = {new: usual[name] for name, new in names.items() if new} | dict(self._extra)
        return {name: value for name, value in body.items() if value is not None}

    def note_refusal(self, message: str) -> None:
        """Stop sending the fields that a server's error `message` names."""
        named = {name for name in _REPLACEMENTS if re.search(rf"\b{name}\b", message)}
        with self._lock:
            new = named - self._refused - self._extra.keys()
            self._refused = self._refused | new
        for name in sorted(new):
            instead = _REPLACEMENTS[name]
            outcome = f"`{instead}` is sent instead" if instead else "it is left out"
            log.info(f"The teacher's server refuses `{name}`, so {outcome}.")

    def note_reasoning(self) -> None:
        """Leave room for reasoning, since a reply reached its limit before it had begun."""
        with self._lock:
            is_news, self._reasoning_tokens = not self._reasoning_tokens, REASONING_TOKENS
        if is_news:
            log.warning(
                f"The teacher reasons first, so each reply may take {REASONING_TOKENS:,} more "
                "tokens. Switching that off with --teacher-extra-body is faster and cheaper."
            )


class _RefusedError(TeacherError):
    """The server will not take a request as it is."""


class Endpoint:
    """A writer that sends a few chat-completions requests at once."""

    def __init__(self, options: TeacherOptions) -> None:
        self._url, self._key = _base_url(options.teacher or ""), _key()
        self._concurrency, self._given_up = options.teacher_concurrency, threading.Event()
        with_key = f", with the key in ${TEACHER_KEY}" if self._key else ""
        log.info(f"Sending requests to {self._url}{with_key}.")
        is_here = urlsplit(self._url).hostname in ("localhost", "127.0.0.1", "::1")
        self._client = openai.OpenAI(
            base_url=self._url,
            api_key="unused",  # `_set_headers` decides
            timeout=options.teacher_timeout,
            max_retries=RETRIES,
            on_retry=self._before_retry,
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False,
                trust_env=not is_here,  # a local server is never reached through a proxy
                event_hooks={"request": [self._set_headers]},
            ),
        )
        self.name = options.teacher_model or self._only_model()
        extra = json.loads(options.teacher_extra_body or "{}")
        self._bodies = RequestBodies(self.name, extra)
        self.identity = [self._url, self.name, extra]

    def write(self, orders: Sequence[Order], task: str) -> Iterator[tuple[int, Reply]]:
        """Yield each reply as it arrives, with the index of its request."""
        self._given_up.clear()
        pool = ThreadPoolExecutor(self._concurrency)
        try:
            with progress.task(task, len(orders)) as shown:
                numbers = {pool.submit(self._reply, order): n for n, order in enumerate(orders)}
                for future in as_completed(numbers):
                    yield numbers[future], future.result()
                    shown.advance()
        finally:
            self._given_up.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _only_model(self) -> str:
        try:
            names = [str(model["id"]) for model in json.loads(self._ask("models"))["data"]]
        except (ValueError, LookupError, TypeError):
            raise TeacherError(f"{self._url} lists no models.", _REMEDIES[404]) from None
        if len(names) != 1:
            raise ConfigError(
                f"{self._url} serves {len(names)} models: {', '.join(names[:10])}",
                "Name one with --teacher-model.",
            )
        return names[0]

    def _reply(self, order: Order) -> Reply:
        """The reply to one order, which is sent again for as long as its body can be improved."""
        while True:
            body = self._bodies.of(order)
            try:
                reply = _read_reply(self._ask("chat/completions", body))
            except _RefusedError as error:
                reply = NoReply.because(error.problem.replace(self._url, "the server"))
                if _ABOUT_THE_PROMPT.search(error.problem):
                    return reply
                self._bodies.note_refusal(error.problem)
                if self._bodies.of(order) != body:
                    continue
                # If it refuses a harmless prompt too, no other would do better, and this raises.
                self._ask("chat/completions", self._bodies.of(replace(order, prompt=_HARMLESS)))
            if reply.stopped or reply.strip():
                return reply
            self._bodies.note_reasoning()
            if self._bodies.of(order) == body:
                return reply

    def _ask(self, path: str, body: Body | None = None) -> bytes:
        """The content of the server's response, after any retries that the client makes."""
        try:
            if body is None:
                return self._client.get(path, cast_to=bytes)
            return self._client.post(path, cast_to=bytes, body=body)
        except openai.APIConnectionError as error:
            is_late = isinstance(error, openai.APITimeoutError)
            problem = "no reply in time" if is_late else "the connection failed"
            remedy = "Raise --teacher-timeout." if is_late else "Check the URL and the server."
            raise TeacherError(
                f"{self._url} failed {RETRIES + 1} times in a row: {problem}.", f"{remedy} {_AGAIN}"
            ) from None
        except openai.APIStatusError as error:
            status, said = error.status_code, error.response.text
            said = " ".join((said.replace(self._key, "...") if self._key else said).split())[:400]
            raise (_RefusedError if status in _BAD_REQUEST else TeacherError)(
                f"{self._url} answered {status}. {said}".strip(),
                _REMEDIES.get(status, f"Check the server. {_AGAIN}"),
            ) from None

    def _set_headers(self, request: Any) -> None:
        """Send only the teacher's key, and none of what the client takes from OPENAI_ variables."""
        for name in set(request.headers) - _HEADERS:
            del request.headers[name]
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def _before_retry(self, retry: openai.RetryEvent) -> None:
        """Announce a long wait, or stop if the caller no longer wants the reply."""
        if self._given_up.is_set():
            raise CancelledError
        if retry.planned_delay >= _NOTICEABLE_WAIT:
            cause = f"status {retry.status_code}" if retry.status_code else f"{retry.reason} error"
            log.warning(f"{self._url}: {cause}. Trying again in {retry.planned_delay:.0f} s.")


def _base_url(teacher: str) -> str:
    try:
        parts = urlsplit(teacher)
        is_sound = is_a_url(teacher) and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or find_secrets(teacher):
        raise ConfigError(
            "--teacher is not a plain URL.",
            f"Write it as http://127.0.0.1:8080/v1, and put any key in {TEACHER_KEY}.",
        )
    path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return f"{parts.scheme}://{parts.netloc}{path}"


def _key() -> str:
    key = os.environ.get(TEACHER_KEY, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{TEACHER_KEY} holds a character that no key has.", "Copy it again.")
    return key


def _read_reply(response: bytes) -> Reply:
    """A completion's text without its reasoning, or the reason why it has none to use."""
    try:
        choice = json.loads(response)["choices"][0]
        ending = (choice.get("finish_reason") or "stop").lower()
        if ending not in _STOPPED | _CUT:
            return NoReply.because(f"the server ended it with `{ending}`")
        message = choice["message"]
        if message.get("refusal"):
            return NoReply.because(DECLINED)
        content = message.get("content") or ""
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part["type"] == "text")
        text = without_reasoning(content).encode(errors="replace").decode()
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return NoReply.because("the server's reply is not in OpenAI's format")
    return Reply(text, ending in _STOPPED)
