"""`/v1/responses`: its items as a chat, and the chat's reply as items. Nothing is stored."""

import json
import time
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Annotated

from pydantic import Field

from tunesmith.data.formats import messages
from tunesmith.data.formats.content import BrokenRowError, Call, Json
from tunesmith.data.formats.fields import as_list
from tunesmith.server.bodies import ApiError, Asked, Body, ChatBody, checked
from tunesmith.server.completion import new_id
from tunesmith.server.replies import Delta, Replies
from tunesmith.server.scheduler import ServedModel

_STATELESS = "This server stores no responses. Send the earlier items themselves in `input`."
_ECHOED = {"instructions", "max_output_tokens", "temperature", "top_p", "reasoning", "text"}
_PARTS = {"reasoning": "reasoning_text", "message": "output_text"}  # the text of each kind of item


class ResponsesBody(Body):
    """A request to `/v1/responses`."""

    prompt_field = "input"
    not_offered = Body.not_offered | {"n": (1,), "prompt": (), "top_logprobs": (0,)}

    input: str | Annotated[list[Json], Field(min_length=1)]
    instructions: str | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Json | None = None
    text: Json | None = None
    include: list[str] | None = None

    def requests(self, model: ServedModel) -> Asked:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name, None):
                raise ApiError(400, _STATELESS, "unsupported_parameter", name)
        if "message.output_text.logprobs" in (self.include or ()):
            message = "For log-probabilities, use /v1/chat/completions."
            raise ApiError(400, message, "unsupported_parameter", "include")
        choice, form = self.tool_choice, (self.text or {}).get("format")
        fields = {
            "messages": self._messages(),
            "tools": self.tools and [_nested(tool, "function") for tool in self.tools],
            "tool_choice": _nested(choice, "function") if isinstance(choice, dict) else choice,
            "response_format": _nested(form, "json_schema") if isinstance(form, dict) else form,
            "reasoning_effort": (self.reasoning or {}).get("effort"),
        }
        with checked():
            body = ChatBody.model_validate(dict(self) | fields)
        return body.requests(model)

    def _messages(self) -> list[Json]:
        """Consecutive items of the assistant's are one turn, and so are those of the system's."""
        items = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items += (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )
        turns: list[Json] = []
        has_text = False  # whether the last turn has a message in it
        for item in items:
            turn, is_message = _turn(item), item.get("type") in (None, "message")
            role = turn["role"]
            if role in ("system", "assistant") and turns and turns[-1]["role"] == role:
                gap = [{"type": "text", "text": "\n\n"}] * (has_text and is_message)
                turns[-1]["content"] += gap + turn["content"]
                has_text |= is_message
            else:
                turns.append(turn)
                has_text = is_message
        return turns


def _nested(flat: Json, key: str) -> Json:
    """A tool, a choice of one or a format, with its fields under `key`, as a chat has them."""
    fields = {name: value for name, value in flat.items() if name != "type" and value is not None}
    return {"type": flat.get("type"), key: fields}


def _turn(item: Json) -> Json:
    """An item as a chat's turn. Its content is a list of parts, unless it is a tool's result."""
    match item.get("type") or "message":
        case "message":
            role, content = item.get("role"), item.get("content")
            parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
            return {"role": "system" if role == "developer" else role, "content": list(parts)}
        case "reasoning":
            parts = as_list(item.get("content") or item.get("summary") or [])
            thoughts = [part | {"type": "reasoning"} for part in parts if isinstance(part, dict)]
            return {"role": "assistant", "content": thoughts}
        case "function_call":
            return {"role": "assistant", "content": [item | {"id": item.get("call_id")}]}
        case "function_call_output":
            try:
                text = messages.read_parts(item.get("output"), "output").text
            except BrokenRowError as error:
                raise ApiError(400, f"An item cannot be used: {error}.", param="input") from None
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": text}
        case "item_reference":
            raise ApiError(400, _STATELESS, "unsupported_parameter", "input")
        case other:
            message = f"This server reads no item of the type {str(other)[:40]!r}. Leave it out."
            raise ApiError(400, message, "unsupported_parameter", "input")


class ModelResponse:
    """A response, which is built by the events that stream it."""

    def __init__(self, replies: Replies) -> None:
        self._replies, body = replies, replies.body
        assert isinstance(body, ResponsesBody)
        self._items: list[Json] = []
        self._pieces: list[str] = []  # of the text of the last item, while that is open
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": replies.model.name,
            "status": "in_progress",
            "output": self._items,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **body.model_dump(include=_ECHOED),
        }

    async def whole(self) -> Json:
        async for _ in self._events():
            pass
        return self._response

    async def events(self) -> AsyncIterator[str]:
        numbers = count()

        def sent(kind: str, fields: Json) -> str:
            data = json.dumps({"type": kind, "sequence_number": next(numbers), **fields})
            return f"event: {kind}\ndata: {data}\n\n"

        try:
            async for kind, fields in self._events():
                yield sent(f"response.{kind}", fields)
        except ApiError as error:
            problem = {"code": "server_error", "message": str(error)}
            yield sent("error", problem | error.body)
            failed = self._response | {"status": "failed", "error": problem}
            yield sent("response.failed", {"response": failed})

    async def _events(self) -> AsyncIterator[tuple[str, Json]]:
        """Each event's kind and fields, which change as the response goes on."""
        for kind in ("created", "in_progress"):
            yield kind, {"response": self._response}
        async for _, delta in self._replies.deltas():
            for event in self._news(delta):
                yield event

    def _news(self, delta: Delta) -> Iterator[tuple[str, Json]]:
        if delta.reasoning:
            yield from self._text("reasoning", delta.reasoning)
        if delta.content or (delta.finish_reason and not (self._items or delta.calls)):
            yield from self._text("message", delta.content)
        if not delta.finish_reason:
            return
        status = "incomplete" if delta.finish_reason == "length" else "completed"
        yield from self._close_text(status)
        for call in delta.calls:
            yield from self._call(call)
        usage = self._replies.usage()
        self._response["status"] = status
        self._response["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.written,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.written,
        }
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield status, {"response": self._response}

    def _text(self, kind: str, piece: str) -> Iterator[tuple[str, Json]]:
        if not (self._pieces and self._items[-1]["type"] == kind):
            yield from self._close_text("completed")
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield self._open(kind, "msg_" if kind == "message" else "rs_", content=[], **own)
            yield self._about("content_part.added", content_index=0, part=_part(kind, ""))
        self._pieces.append(piece)
        yield self._about(f"{_PARTS[kind]}.delta", content_index=0, delta=piece, logprobs=[])

    def _close_text(self, status: str) -> Iterator[tuple[str, Json]]:
        if self._pieces:
            kind, text, self._pieces = self._items[-1]["type"], "".join(self._pieces), []
            yield self._about(f"{_PARTS[kind]}.done", content_index=0, text=text, logprobs=[])
            yield self._about("content_part.done", content_index=0, part=_part(kind, text))
            yield self._close(status, content=[_part(kind, text)])

    def _call(self, call: Call) -> Iterator[tuple[str, Json]]:
        text, call_id = json.dumps(call.arguments), new_id("call_")
        yield self._open("function_call", "fc_", name=call.name, call_id=call_id, arguments="")
        yield self._about("function_call_arguments.delta", delta=text)
        yield self._about("function_call_arguments.done", name=call.name, arguments=text)
        yield self._close("completed", arguments=text)

    def _open(self, kind: str, prefix: str, **fields: object) -> tuple[str, Json]:
        self._items.append({"id": new_id(prefix), "type": kind, "status": "in_progress", **fields})
        return self._about("output_item.added", item=self._items[-1])

    def _close(self, status: str, **fields: object) -> tuple[str, Json]:
        self._items[-1].update(status=status, **fields)
        return self._about("output_item.done", item=self._items[-1])

    def _about(self, kind: str, **fields: object) -> tuple[str, Json]:
        """An event about the last item."""
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return kind, place | fields


def _part(kind: str, text: str) -> Json:
    own: Json = {"annotations": []} if kind == "message" else {}
    return {"type": _PARTS[kind], "text": text, **own}
