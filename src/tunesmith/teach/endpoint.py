"""A teacher model behind an OpenAI-compatible URL, the only host that a document is sent to."""

import json
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
import tenacity
import urllib3

from tunesmith import progress
from tunesmith.config.objectives import TeacherOptions
from tunesmith.errors import ConfigError, TeacherError
from tunesmith.inference.generate import Reply
from tunesmith.teach.request_body import RequestBodies
from tunesmith.teach.writers import Order

log = logging.getLogger(__name__)

T = TypeVar("T")

KEY = "TUNESMITH_TEACHER_KEY"
WAITS = (1, 2, 4, 8, 16, 32)  # seconds before each further try: they outlast a rate limit's minute

_AT_ONCE = 4
_MOST_BYTES = 2**20
_NOTICEABLE_WAIT, _LONGEST_WAIT = 8, 120  # seconds
_TRANSIENT, _BAD_REQUEST = {408, 409, 425, 429}, {400, 422}
_AGAIN = "What it has written so far is kept, so run the command again"
_REMEDIES = {
    401: f"Put its key in the environment variable {KEY}.",
    403: f"Put its key in the environment variable {KEY}.",
    404: "Check the URL, which usually ends in /v1, and --teacher-model.",
}


class _TransientError(Exception):
    """A failure that is worth a retry, after at least `wait` seconds."""

    def __init__(self, problem: str, wait: float = 0) -> None:
        super().__init__(problem)
        self.wait = wait


class _RefusedError(TeacherError):
    """The server will not take a request as it is, and `said` why."""

    def __init__(self, problem: str, said: str) -> None:
        remedy = (
            "Check --teacher-model. --teacher-extra-body sets a field, or with null leaves it out."
        )
        super().__init__(problem, remedy)
        self.said = said


def _backoff(state: tenacity.RetryCallState) -> float:
    """The seconds before the next try: those in `WAITS`, or the server's Retry-After if longer."""
    error = state.outcome and state.outcome.exception()
    usual = tenacity.wait_chain(*map(tenacity.wait_fixed, WAITS))(state)
    return max(usual, error.wait if isinstance(error, _TransientError) else 0)


def is_a_url(teacher: str) -> bool:
    return teacher.lower().startswith(("http://", "https://"))


class Endpoint:
    """A chat-completions client that sends a few requests at once, and retries them."""

    def __init__(self, options: TeacherOptions) -> None:
        try:
            parts = urlsplit(options.teacher or "")
            is_sound = parts.hostname and parts.port != 0 and not (parts.username or parts.query)
        except ValueError:
            is_sound = False
        if not is_sound:
            raise ConfigError(
                "--teacher is not a plain URL.",
                f"Write it as http://127.0.0.1:8080/v1, and put any key in {KEY}.",
            )
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._url, self._timeout = f"{parts.scheme}://{parts.netloc}{path}", options.teacher_timeout
        self._is_here = parts.hostname in ("localhost", "127.0.0.1", "::1")
        self._given_up = threading.Event()
        self.name = options.teacher_model or self._only_model()
        extra = json.loads(options.teacher_extra_body or "{}")
        self._bodies = RequestBodies(self.name, extra)
        self.identity = [self._url, self.name, *([extra] if extra else [])]

    def write(self, orders: Sequence[Order], task: str) -> Iterator[tuple[int, Reply]]:
        """Yield each reply as it arrives, with the index of its request."""
        self._given_up.clear()
        pool = ThreadPoolExecutor(_AT_ONCE)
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
        names = self._ask("models", None, lambda found: [str(m["id"]) for m in found["data"]])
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
                reply = self._ask("chat/completions", body, _read_reply)
            except _RefusedError as error:
                self._bodies.note_refusal(error.said)
                if self._bodies.of(order) == body:
                    raise
                continue
            if reply.stopped or reply.strip():
                return reply
            self._bodies.note_reasoning()
            if self._bodies.of(order) == body:
                return reply

    def _ask(self, path: str, body: object, read: Callable[[Any], T]) -> T:
        def attempt() -> T:
            try:
                return read(json.loads(self._fetch(path, body)))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                raise _TransientError("its reply is not in OpenAI's format") from None

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_TransientError),
            stop=tenacity.stop_after_attempt(len(WAITS) + 1),
            wait=_backoff,
            sleep=self._sleep,
            before_sleep=self._announce_wait,
            reraise=True,
        )
        try:
            return retrying(attempt)
        except _TransientError as error:
            raise TeacherError(
                f"{self._url} failed {len(WAITS) + 1} times in a row: {error}.",
                f"Check the server, or raise --teacher-timeout. {_AGAIN}.",
            ) from None

    def _announce_wait(self, state: tenacity.RetryCallState) -> None:
        if state.outcome and (seconds := state.upcoming_sleep) >= _NOTICEABLE_WAIT:
            log.warning(f"{self._url}: {state.outcome.exception()}. Trying again in {seconds:g} s.")

    def _sleep(self, seconds: float) -> None:
        """Wait before a retry, unless the caller no longer wants the reply."""
        if self._given_up.wait(seconds):
            raise CancelledError

    def _fetch(self, path: str, body: Any) -> bytes:
        """Make one request. It follows no redirect, and uses no proxy for a local server."""
        key, deadline = os.environ.get(KEY, "").strip(), time.monotonic() + self._timeout
        content = b""
        try:
            with requests.Session() as session:
                session.trust_env = not self._is_here
                response = session.request(
                    "POST" if body else "GET",
                    f"{self._url}/{path}",
                    json=body,
                    headers={"Authorization": f"Bearer {key}"} if key else {},
                    timeout=self._timeout,
                    allow_redirects=False,
                    stream=True,
                )
                while block := response.raw.read1(2**16, decode_content=True):
                    if len(content := content + block) > _MOST_BYTES:
                        raise _TransientError("its reply is over 1 MiB")
                    if time.monotonic() > deadline:
                        raise requests.Timeout
        except (requests.Timeout, urllib3.exceptions.TimeoutError):
            raise _TransientError(f"no reply in {self._timeout:g} seconds") from None
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise _TransientError(f"the connection failed ({type(error).__name__})") from None
        if (status := response.status_code) == 200:
            return content
        said = content.decode(errors="replace")
        said = " ".join((said.replace(key, "...") if key else said).split())[:400]
        if status in _TRANSIENT or status >= 500:
            wait = response.headers.get("Retry-After", "")
            seconds = min(int(wait), _LONGEST_WAIT) if wait.isdecimal() else 0
            raise _TransientError(f"it answered {status} {said}".strip(), seconds)
        problem = f"{self._url} answered {status}. {said}".strip()
        if status in _BAD_REQUEST:
            raise _RefusedError(problem, said)
        raise TeacherError(
            problem,
            _REMEDIES.get(status, "Check --teacher and --teacher-model. No redirect is followed."),
        )


def _read_reply(found: Any) -> Reply:
    """A completion's text, without reasoning. A refusal or mere reasoning has null for content."""
    choice = found["choices"][0]
    text = re.sub(r"(?s)\A\s*<think>.*?(</think>|\Z)", "", choice["message"].get("content") or "")
    return Reply(text.encode(errors="replace").decode(), choice.get("finish_reason") != "length")
