"""One request's answer: its jobs, and their text as OpenAI's chunks or as one completion."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from tunesmith.data.formats.content import Json
from tunesmith.errors import DataError
from tunesmith.inference import prompts
from tunesmith.inference.generate import ContextError, ReplyStream, Request
from tunesmith.server.models import Served
from tunesmith.server.protocol import ApiError, Body, ChatBody, TextBody
from tunesmith.server.scheduler import Job


@dataclass(slots=True)
class Choice:
    """One reply. Text is held back for as long as it may prove to be a stop string or a call."""

    model: Served
    stops: Sequence[str]
    tools: Sequence[Json]
    written: str = ""
    sent: str = ""
    calls: list[Json] = field(default_factory=list)
    finish_reason: str | None = None

    def add(self, piece: str) -> str:
        """Take more of the reply, and return the text that can now be sent."""
        self.written += piece
        text = self._before_stop()
        if text == self.written:
            starts = (stop[:n] for stop in self.stops for n in range(1, len(stop)))
            text = text[: len(text) - max(map(len, filter(text.endswith, starts)), default=0)]
        if self.tools and self.model.calls:
            text = text[: self.model.calls.possible_start(text)]
        return self._unsent(text)

    def finish(self, has_stopped: bool) -> str:
        """End the reply, and return the rest of its text."""
        text = self._before_stop()
        self.finish_reason = "stop" if has_stopped or text != self.written else "length"
        if self.tools and self.model.calls and self.finish_reason == "stop":
            text, calls = self.model.calls.split(text, self.tools)
            for call in calls:
                function = {"name": call.name, "arguments": json.dumps(call.arguments)}
                self.calls.append(
                    {"id": _new_id("call_"), "type": "function", "function": function}
                )
                self.finish_reason = "tool_calls"
        return self._unsent(text)

    def _before_stop(self) -> str:
        places = [place for stop in self.stops if (place := self.written.find(stop)) >= 0]
        return self.written[: min(places, default=None)]

    def _unsent(self, text: str) -> str:
        new = text[len(self.sent) :]
        self.sent += new
        return new


class Answer:
    """The replies to one request. The scheduler's thread writes them, and `loop` reads them."""

    def __init__(
        self, body: Body, model: Served, max_length: int, loop: asyncio.AbstractEventLoop
    ) -> None:
        """Raises ApiError if the prompt cannot be used."""
        self._is_chat, self._loop = isinstance(body, ChatBody), loop
        self._has_usage = bool((body.stream_options or {}).get("include_usage"))
        self._events: asyncio.Queue[tuple[int, str | ApiError | None]] = asyncio.Queue()
        self._head = {
            "id": _new_id("chatcmpl-" if self._is_chat else "cmpl-"),
            "created": int(time.time()),
            "model": model.name,
        }
        requests, tools = _requests(body, model, max_length)
        self._prompt_tokens = sum(len(request.ids) for request in requests)
        self.jobs: list[Job] = []
        for index, request in enumerate(r for r in requests for _ in range(body.n or 1)):
            options = prompts.for_row(request.options, index) if index else request.options
            own = replace(request, options=options, until=body.stops)
            text = ReplyStream(own, model.chat.tokenizer, partial(self._tell, index))
            self.jobs.append(Job(model, text, partial(self._end, index)))
        self._choices = [Choice(model, body.stops, tools) for _ in self.jobs]

    def abandon(self) -> None:
        """Stop writing, since nobody will read it."""
        for job in self.jobs:
            job.text.is_abandoned = True
        self._events.put_nowait((0, ApiError(499, "The client has gone.")))

    async def whole(self) -> Json:
        """The completion, once every reply has ended."""
        async for _ in self._pieces():
            pass
        choices = []
        for index, choice in enumerate(self._choices):
            content = choice.sent or (None if choice.calls else "")
            calls = {"tool_calls": choice.calls} if choice.calls else {}
            message = {"role": "assistant", "content": content, **calls}
            own = {"message": message} if self._is_chat else {"text": choice.sent}
            choices.append(_choice(index, own, choice.finish_reason))
        kind = "chat.completion" if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        """The completion's chunks, as server-sent events."""
        try:
            for index in range(len(self._choices)) if self._is_chat else ():
                yield self._chunk(index, {"role": "assistant", "content": ""})
            async for index, text in self._pieces():
                if text:
                    yield self._chunk(index, {"content": text})
                if (choice := self._choices[index]).calls:
                    calls = [{"index": n, **call} for n, call in enumerate(choice.calls)]
                    yield self._chunk(index, {"tool_calls": calls})
                if choice.finish_reason:
                    yield self._chunk(index, {}, choice.finish_reason)
            if self._has_usage:
                yield self._event([], usage=self._usage())
        except ApiError as error:
            yield f"data: {json.dumps(error.body)}\n\n"
        yield "data: [DONE]\n\n"

    async def _pieces(self) -> AsyncIterator[tuple[int, str]]:
        while not all(choice.finish_reason for choice in self._choices):
            index, event = await self._events.get()
            if isinstance(event, ApiError):
                raise event
            choice, text = self._choices[index], self.jobs[index].text
            yield index, choice.finish(text.stopped) if event is None else choice.add(event)

    def _tell(self, index: int, event: str | ApiError | None) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._events.put_nowait, (index, event))

    def _end(self, index: int, failure: str | None) -> None:
        self._tell(index, None if failure is None else ApiError(500, failure))

    def _chunk(self, index: int, delta: Json, finish_reason: str | None = None) -> str:
        own = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
        return self._event([_choice(index, own, finish_reason)])

    def _event(self, choices: list[Json], **more: object) -> str:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return f"data: {json.dumps({**self._head, 'object': kind, 'choices': choices, **more})}\n\n"

    def _usage(self) -> Json:
        written = sum(len(job.text.reply.ids) for job in self.jobs)
        counts = {"prompt_tokens": self._prompt_tokens, "completion_tokens": written}
        return counts | {"total_tokens": self._prompt_tokens + written}


def _requests(body: Body, model: Served, max_length: int) -> tuple[list[Request], Sequence[Json]]:
    """A request for each prompt, and the tools that the model may call."""
    options = body.options(max_length)
    try:
        if isinstance(body, TextBody):
            texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
            return [Request.of(model.chat, text, options, max_length) for text in texts], ()
        assert isinstance(body, ChatBody)
        tools = () if body.other("tool_choice") == "none" else body.tools
        chat = prompts.conversation(body.messages, model.prompting, tools)
        chat = prompts.with_pictures(chat, model.chat, folder=None)  # a client names no file
        return [Request.of(model.chat, chat, options, max_length)], chat.tools
    except ContextError as error:
        message = f"{error.problem} Shorten it, or raise the server's --max-length."
        raise ApiError(400, message, "context_length_exceeded") from None
    except DataError as error:
        raise ApiError(400, f"{error.problem} {error.remedy}", param="messages") from None


def _choice(index: int, own: Json, finish_reason: str | None) -> Json:
    return {"index": index, **own, "logprobs": None, "finish_reason": finish_reason}


def _new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]
