"""The JSON of `/v1/chat/completions` and `/v1/completions`, whole or streamed."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator

from tunesmith.data.formats.content import Json
from tunesmith.server.bodies import ApiError
from tunesmith.server.replies import Delta, Replies

_LOWEST_LOGPROB = -9999.0  # OpenAI's, since JSON has no infinity


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]


class _Completion(ABC):
    """What the two routes share. They differ in their choices."""

    id_prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, replies: Replies) -> None:
        self._replies, self._has_logprobs = replies, replies.bytes_of is not None
        id_, name = new_id(self.id_prefix), replies.model.name
        self._head = {"id": id_, "created": int(time.time()), "model": name}
        self._offsets = [0] * len(replies.pending)  # the characters that each reply has had

    async def whole(self) -> Json:
        """The response, once every reply has ended."""
        deltas = {index: delta async for index, delta in self._replies.deltas()}
        choices = [self._choice(index, deltas[index]) for index in sorted(deltas)]
        return {**self._head, "object": self.kind, "choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        """The response in chunks, as server-sent events."""
        try:
            async for index, delta in self._replies.deltas():
                yield "".join(self._event([one]) for one in self._chunks(index, delta))
            if (self._replies.body.stream_options or {}).get("include_usage"):
                yield self._event([], usage=self._usage())
        except ApiError as error:
            yield f"data: {json.dumps(error.body)}\n\n"
        yield "data: [DONE]\n\n"

    @abstractmethod
    def _choice(self, index: int, delta: Delta) -> Json: ...

    def _chunks(self, index: int, delta: Delta) -> Iterator[Json]:
        yield self._choice(index, delta)

    def _event(self, choices: list[Json], **more: object) -> str:
        chunk = {**self._head, "object": self.chunk_kind, "choices": choices, **more}
        return f"data: {json.dumps(chunk)}\n\n"

    def _scored(self, id_: int, logprob: float | None) -> Json:
        """A token with its log-probability. Part of a character is spelled as escapes."""
        assert logprob is not None
        assert self._replies.bytes_of
        spelled = self._replies.bytes_of(id_)
        text = spelled.decode(errors="backslashreplace")
        return {"token": text, "bytes": list(spelled), "logprob": max(_LOWEST_LOGPROB, logprob)}

    def _usage(self) -> Json:
        usage = self._replies.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.written,
            "total_tokens": usage.prompt + usage.written,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


class ChatCompletion(_Completion):
    id_prefix, kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    async def events(self) -> AsyncIterator[str]:
        for index in range(len(self._replies.pending)):
            opening = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
            yield self._event([{"index": index, "logprobs": None, **opening}])
        async for event in super().events():
            yield event

    def _choice(self, index: int, delta: Delta) -> Json:
        content = delta.content or (None if delta.calls else "")
        message = {"role": "assistant", "content": content, **_beside_content(delta)}
        ending = {"logprobs": self._logprobs(delta), "finish_reason": delta.finish_reason}
        return {"index": index, "message": message, **ending}

    def _chunks(self, index: int, delta: Delta) -> Iterator[Json]:
        """The reason comes in a chunk of its own, since some clients read nothing beside it."""
        news = _beside_content(delta)
        if delta.content:
            news["content"] = delta.content
        for number, call in enumerate(news.get("tool_calls", ())):
            call["index"] = number
        chunk = {"index": index, "delta": {}, "logprobs": None, "finish_reason": None}
        if news or (self._has_logprobs and delta.tokens):
            yield chunk | {"delta": news, "logprobs": self._logprobs(delta)}
        if delta.finish_reason:
            yield chunk | {"finish_reason": delta.finish_reason}

    def _logprobs(self, delta: Delta) -> Json | None:
        if not self._has_logprobs:
            return None
        content = [
            self._scored(token.id, token.logprob)
            | {"top_logprobs": [self._scored(*other) for other in token.alternatives]}
            for token in delta.tokens
        ]
        return {"content": content, "refusal": None}


def _beside_content(delta: Delta) -> Json:
    """A message's reasoning and calls. Clients differ in the name that they read reasoning by."""
    fields: Json = {}
    if delta.reasoning:
        fields = dict.fromkeys(("reasoning", "reasoning_content"), delta.reasoning)
    for call in delta.calls:
        function = {"name": call.name, "arguments": json.dumps(call.arguments)}
        made = {"id": new_id("call_"), "type": "function", "function": function}
        fields.setdefault("tool_calls", []).append(made)
    return fields


class TextCompletion(_Completion):
    id_prefix, kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def _choice(self, index: int, delta: Delta) -> Json:
        logprobs = self._logprobs(index, delta) if self._has_logprobs else None
        ending = {"logprobs": logprobs, "finish_reason": delta.finish_reason}
        return {"index": index, "text": delta.content, **ending}

    def _logprobs(self, index: int, delta: Delta) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token in delta.tokens:
            own = self._scored(token.id, token.logprob)
            listed = [*(self._scored(*other) for other in token.alternatives), own]
            columns["tokens"].append(own["token"])
            columns["token_logprobs"].append(own["logprob"])
            columns["top_logprobs"].append({one["token"]: one["logprob"] for one in listed})
            columns["text_offset"].append(self._offsets[index])
            self._offsets[index] += len(token.text)
        return columns
