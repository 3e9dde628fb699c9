"""OpenAI's chat and completions API: a request, its replies, and their JSON, whole or streamed."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tunesmith.config import ReplyOptions
from tunesmith.data.chat.parsing import Stream
from tunesmith.data.formats.content import Conversation, Json
from tunesmith.errors import DataError
from tunesmith.inference import prompts
from tunesmith.inference.request import ContextError, Request
from tunesmith.inference.ticket import Ticket, Token
from tunesmith.server.scheduler import PendingReply, ServedModel

_MOST_CHOICES = 128

# Fields that this server does not support, each with the values that would change nothing.
_NOT_OFFERED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "top_logprobs"), (0,)),
    **dict.fromkeys(("logprobs", "echo"), (False,)),
    **dict.fromkeys(("best_of", "repetition_penalty"), (1,)),
    **dict.fromkeys(("functions", "function_call", "audio"), ()),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_choice": ("auto", "none"),
    "top_k": (-1, 0),
}

_Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class ApiError(Exception):
    """A refusal, with its HTTP status and a body in OpenAI's form."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Body(BaseModel):
    """The fields of both kinds of request. Unknown fields are ignored."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    n: int | None = Field(None, ge=1, le=_MOST_CHOICES)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """The checked request. Raises ApiError."""
        try:
            body = cls.model_validate_json(content)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0]) if first["loc"] else None
            raise ApiError(400, f"{name or 'The body'}: {first['msg']}.", param=name) from None
        for name, harmless in _NOT_OFFERED.items():
            if getattr(body, name, None) not in (None, *harmless):
                message = f"This server does not offer `{name}` with that value. Leave it out."
                raise ApiError(400, message, "unsupported_parameter", name)
        return body

    @property
    def stops(self) -> list[str]:
        """The texts that end a reply."""
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def _request(self, model: ServedModel, prompt: str | Conversation) -> Request:
        """A reply is greedy and goes on until the model stops, unless the body says otherwise."""
        given = {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens or model.max_length,
            "temperature": 0 if self.top_p == 0 else self.temperature or 0,
            "top_p": self.top_p or 1,
            "seed": None if self.seed is None else self.seed % 2**63,
        }
        options = ReplyOptions.parse(given)
        return Request.of(model.chat, prompt, options, model.max_length)


class ChatBody(Body):
    """A request to `/v1/chat/completions`."""

    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None

    def requests(self, model: ServedModel) -> tuple[list[Request], Sequence[Json]]:
        """The request for the chat's next turn, and the tools that the model may call."""
        tools = () if getattr(self, "tool_choice", None) == "none" else self.tools
        chat = prompts.conversation(self.messages, model.prompting, tools)
        chat = prompts.with_pictures(chat, model.chat, folder=None)  # a client may name no file
        return [self._request(model, chat)], chat.tools


class TextBody(Body):
    """A request to `/v1/completions`."""

    prompt: str | Annotated[list[str], Field(min_length=1, max_length=_MOST_CHOICES)]

    def requests(self, model: ServedModel) -> tuple[list[Request], Sequence[Json]]:
        """A request to continue each text, and no tools."""
        texts = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        return [self._request(model, text) for text in texts], ()


@dataclass(slots=True)
class Choice:
    """One reply. Text is held back while it could still be a stop string or a tool call."""

    stops: Sequence[str]
    stream: Stream | None = None  # if the request offers tools
    taken: str = ""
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
            text = text.removesuffix(max(filter(text.endswith, starts), key=len, default=""))
        return self._unsent(text)

    def finish(self, has_stopped: bool) -> str:
        """End the reply, and return the rest of its text."""
        text = self._before_stop()
        self.finish_reason = "stop" if has_stopped or text != self.written else "length"
        text = self._unsent(text)
        if self.stream:
            deltas, parsed = self.stream.finish()
            text, self.sent = text + deltas.content, parsed.content
            for call in parsed.calls:
                function = {"name": call.name, "arguments": json.dumps(call.arguments)}
                self.calls.append({"id": _id("call_"), "type": "function", "function": function})
                self.finish_reason = "tool_calls"
        return text

    def _before_stop(self) -> str:
        places = [self.written.index(stop) for stop in self.stops if stop in self.written]
        return self.written[: min(places, default=None)]

    def _unsent(self, text: str) -> str:
        new = text[len(self.taken) :]
        self.taken += new
        new = self.stream.add(new).content if self.stream else new
        self.sent += new
        return new


class Completion:
    """The replies to one request. The scheduler's thread writes them, and `loop` reads them."""

    def __init__(
        self, body: ChatBody | TextBody, model: ServedModel, loop: asyncio.AbstractEventLoop
    ) -> None:
        """Raises ApiError if the prompt cannot be used."""
        self._body, self._is_chat, self._loop = body, isinstance(body, ChatBody), loop
        # By the reply's index: a piece of its text, an error, or None for its end.
        self._events: asyncio.Queue[tuple[int, str | ApiError | None]] = asyncio.Queue()
        id_ = _id("chatcmpl-" if self._is_chat else "cmpl-")
        self._head = {"id": id_, "created": int(time.time()), "model": model.name}
        try:
            requests, tools = body.requests(model)
        except ContextError as error:
            message = f"{error.problem} Shorten it, or raise the server's --max-length."
            raise ApiError(400, message, "context_length_exceeded") from None
        except DataError as error:
            raise ApiError(400, f"{error.problem} {error.remedy}", param="messages") from None
        self._prompt_tokens = sum(len(request.ids) for request in requests)
        self.replies: list[PendingReply] = []
        for index, request in enumerate(r for r in requests for _ in range(body.n or 1)):
            options = prompts.for_row(request.options, index) if index else request.options
            own = replace(request, options=options, until=body.stops)
            text = Ticket(own, model.chat.tokenizer, partial(self._take, index))
            self.replies.append(PendingReply(model, text, partial(self._end, index)))
        stream = partial(model.chat.parser.stream, requests[0].ids, tools)
        self._choices = [Choice(body.stops, stream() if tools else None) for _ in self.replies]

    def abandon(self) -> None:
        """Stop writing the replies, since nobody will read them."""
        for reply in self.replies:
            reply.ticket.is_cancelled = True
        self._events.put_nowait((0, ApiError(499, "The client has gone.")))

    async def whole(self) -> Json:
        """The response, once every reply has ended."""
        async for _ in self._pieces():
            pass
        choices = []
        for index, choice in enumerate(self._choices):
            message: Json = {"role": "assistant", "content": choice.sent}
            if choice.calls:
                message = {**message, "content": choice.sent or None, "tool_calls": choice.calls}
            choices.append(self._choice(index, "message", message, choice.finish_reason))
        kind = "chat.completion" if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        """The response in chunks, as server-sent events."""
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
            if (self._body.stream_options or {}).get("include_usage"):
                yield self._event([], usage=self._usage())
        except ApiError as error:
            yield f"data: {json.dumps(error.body)}\n\n"
        finally:
            self.abandon()
        yield "data: [DONE]\n\n"

    async def _pieces(self) -> AsyncIterator[tuple[int, str]]:
        while not all(choice.finish_reason for choice in self._choices):
            index, event = await self._events.get()
            if isinstance(event, ApiError):
                raise event
            choice, text = self._choices[index], self.replies[index].ticket
            yield index, choice.finish(text.stopped) if event is None else choice.add(event)

    def _take(self, index: int, token: Token) -> None:
        if token.text:
            self._tell(index, token.text)

    def _tell(self, index: int, event: str | ApiError | None) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._events.put_nowait, (index, event))

    def _end(self, index: int, failure: str | None) -> None:
        self._tell(index, None if failure is None else ApiError(500, failure))

    def _choice(self, index: int, key: str, message: Json, finish_reason: str | None) -> Json:
        own = {key: message} if self._is_chat else {"text": message.get("content", "")}
        return {"index": index, **own, "logprobs": None, "finish_reason": finish_reason}

    def _chunk(self, index: int, delta: Json, finish_reason: str | None = None) -> str:
        return self._event([self._choice(index, "delta", delta, finish_reason)])

    def _event(self, choices: list[Json], **more: object) -> str:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return f"data: {json.dumps({**self._head, 'object': kind, 'choices': choices, **more})}\n\n"

    def _usage(self) -> Json:
        written = sum(len(reply.ticket.reply.ids) for reply in self.replies)
        counts = {"prompt_tokens": self._prompt_tokens, "completion_tokens": written}
        return counts | {"total_tokens": self._prompt_tokens + written}


def _id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]
