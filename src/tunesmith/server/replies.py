"""The replies to one request, on their way from the model's thread to the HTTP thread."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tunesmith.data.formats.content import Call
from tunesmith.errors import TunesmithError
from tunesmith.inference.grammar import token_bytes
from tunesmith.inference.prompts import for_row
from tunesmith.inference.request import ContextError
from tunesmith.inference.ticket import Ticket, Token
from tunesmith.server.bodies import ApiError, Body
from tunesmith.server.scheduler import PendingReply, ServedModel
from tunesmith.server.structure import Reader

# Tokens that come faster than this share an event, since sending one takes a core from the model.
_EVENT_SECONDS = 0.025


class Delta(NamedTuple):
    """What a reply has gained since it was last read. Only its last delta has calls."""

    content: str
    reasoning: str
    tokens: list[Token]  # but for the stop token
    calls: Sequence[Call] = ()
    finish_reason: str | None = None


class Usage(NamedTuple):
    """The tokens of a request, where a prompt counts once however many replies it has."""

    prompt: int
    cached: int
    written: int
    reasoning: int


@dataclass(slots=True)
class StopFilter:
    """Ends a text before its first stop string, and holds back what could prove to be one."""

    stops: Sequence[str]
    held: str = ""
    has_stopped: bool = False

    def add(self, piece: str, is_last: bool) -> str:
        """Take more of the text, and return what can now be sent."""
        text = "" if self.has_stopped else self.held + piece
        if places := [text.index(stop) for stop in self.stops if stop in text]:
            self.has_stopped = True
            return text[: min(places)]
        starts = (stop[:n] for stop in self.stops for n in range(min(len(stop), len(text) + 1)))
        self.held = "" if is_last else max(filter(text.endswith, starts), key=len, default="")
        return text.removesuffix(self.held)


class _Choice:
    """One reply. The model's thread adds to `unread`, and then sets `has_ended`."""

    def __init__(self, stops: Sequence[str], reader: Reader | None, most_calls: int | None) -> None:
        self.unread: deque[Token] = deque()
        self.has_ended = False
        self.reasoning = ""  # once it has all been read
        self._filter, self._reader, self._most_calls = StopFilter(stops), reader, most_calls

    def read(self, ticket: Ticket) -> Delta:
        is_last = self.has_ended  # before the tokens are taken, so that none can come after
        tokens = [self.unread.popleft() for _ in range(len(self.unread))]
        text = self._filter.add("".join(token.text for token in tokens), is_last)
        tokens = [token for token in tokens if token.id not in ticket.request.stops]
        content, reasoning = self._reader.add(text) if self._reader else (text, "")
        if not is_last:
            return Delta(content, reasoning, tokens)
        reason = "stop" if ticket.stopped or self._filter.has_stopped else "length"
        if not self._reader:
            return Delta(content, reasoning, tokens, (), reason)
        rest, parsed = self._reader.finish()
        self.reasoning = parsed.reasoning
        reason = "tool_calls" if parsed.calls and reason == "stop" else reason
        content, reasoning = content + rest.content, reasoning + rest.reasoning
        return Delta(content, reasoning, tokens, parsed.calls[: self._most_calls], reason)


class Replies:
    """The replies to one request. The scheduler's thread writes them, and `loop` reads them."""

    def __init__(self, body: Body, model: ServedModel, loop: asyncio.AbstractEventLoop) -> None:
        """Raises ApiError if the request cannot be used."""
        self.body, self.model, self._loop = body, model, loop
        self._news, self._next_event = asyncio.Event(), 0.0
        self._failure: ApiError | None = None
        try:
            requests, new_reader, most_calls = body.requests(model)
        except ContextError as error:
            message = f"{error.problem} Shorten it, or raise the server's --max-length."
            raise ApiError(400, message, "context_length_exceeded") from None
        except TunesmithError as error:
            message = f"{error.problem} {error.remedy}"
            raise ApiError(400, message, param=body.prompt_field) from None
        self.bytes_of = None if body.alternatives is None else token_bytes(model.chat.tokenizer)
        self.pending: list[PendingReply] = []
        self._choices: list[_Choice] = []
        for index, request in enumerate(r for r in requests for _ in range(body.n or 1)):
            self._choices.append(choice := _Choice(request.until, new_reader(), most_calls))
            own = replace(request, options=for_row(request.options, index))
            on_token = partial(self._take, choice) if body.stream else choice.unread.append
            ticket = Ticket(own, model.chat.tokenizer, on_token)
            self.pending.append(PendingReply(model, ticket, partial(self._end, choice)))

    def abandon(self) -> None:
        """Stop writing the replies, since nobody will read them."""
        for reply in self.pending:
            reply.ticket.is_cancelled = True
        self._failure = ApiError(499, "The client has gone.")
        self._news.set()

    async def deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        """Each reply's index with its news. A reply that is not streamed comes in one delta."""
        unfinished = dict(enumerate(self._choices))
        while unfinished:
            await self._news.wait()
            self._news.clear()
            for index, choice in list(unfinished.items()):
                if self._failure:
                    raise self._failure
                if choice.has_ended or (choice.unread and self.body.stream):
                    delta = choice.read(self.pending[index].ticket)
                    if delta.finish_reason:
                        del unfinished[index]
                    yield index, delta

    def usage(self) -> Usage:
        tickets, encode = [reply.ticket for reply in self.pending], self.model.chat.tokenizer.encode
        firsts = tickets[:: self.body.n or 1]
        written = sum(len(ticket.ids) for ticket in tickets)
        reasoning = sum(len(encode(choice.reasoning)) for choice in self._choices)
        return Usage(
            prompt=sum(len(ticket.request.ids) for ticket in firsts),
            cached=sum(ticket.cached_tokens for ticket in firsts),
            written=written,
            reasoning=min(reasoning, written),
        )

    def _take(self, choice: _Choice, token: Token) -> None:
        choice.unread.append(token)
        if token.text and (now := time.monotonic()) >= self._next_event:
            self._next_event = now + _EVENT_SECONDS
            self._wake()

    def _end(self, choice: _Choice, failure: str | None) -> None:
        if failure is None:
            choice.has_ended = True
        else:
            self._failure = ApiError(500, failure)
        self._wake()

    def _wake(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._news.set)
