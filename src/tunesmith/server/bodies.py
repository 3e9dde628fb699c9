"""A request's body: its fields, their limits, and the Requests that it makes of a model."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from tunesmith.config import ReplyOptions
from tunesmith.data.formats.content import Conversation, Json
from tunesmith.errors import ConfigError
from tunesmith.inference import prompts
from tunesmith.inference.grammar import for_schema
from tunesmith.inference.request import Request
from tunesmith.server import structure
from tunesmith.server.scheduler import ServedModel
from tunesmith.server.structure import ForcedCalls, Reader

_MOST_CHOICES = 128
_MOST_ALTERNATIVES = 20
# The fields that mean the same as the ReplyOptions of their names.
_SAMPLING = {"temperature", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}

# Fields that this server does not support, each with the values that would change nothing.
_NOT_OFFERED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("functions", "function_call", "audio", "structured_outputs"), ()),
    **dict.fromkeys(("guided_json", "guided_choice", "guided_regex", "guided_grammar"), ()),
    **dict.fromkeys(("echo", "ignore_eos", "background"), (False,)),
    "best_of": (1,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "suffix": ("",),
}

_Stop = Annotated[str, Field(min_length=1, max_length=1000)]
_Ids = Annotated[list[StrictInt], Field(min_length=1)]
Alternatives = Annotated[int, Field(ge=0, le=_MOST_ALTERNATIVES)]


class ApiError(Exception):
    """A refusal, with its HTTP status and a body in OpenAI's form."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@contextmanager
def checked() -> Iterator[None]:
    """Turn pydantic's refusal of a body into a 400 that names the field."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0]) if first["loc"] else None
        raise ApiError(400, f"{name or 'The body'}: {first['msg']}.", param=name) from None


class Asked(NamedTuple):
    """A request for each of a body's prompts, and how to read a reply that is not plain text."""

    requests: list[Request]
    new_reader: Callable[[], Reader | None] = lambda: None
    most_calls: int | None = None


class Body(BaseModel):
    """The fields of every kind of request. Unknown fields are ignored."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    prompt_field: ClassVar[str]
    not_offered: ClassVar[dict[str, tuple[object, ...]]] = _NOT_OFFERED

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=2**31)  # vLLM's clients switch it off with -1
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        None, max_length=1024
    )
    seed: int | None = None
    n: int | None = Field(None, ge=1, le=_MOST_CHOICES)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: Json | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """The checked request. Raises ApiError."""
        with checked():
            body = cls.model_validate_json(content)
        for name, harmless in cls.not_offered.items():
            if getattr(body, name, None) not in (None, *harmless):
                message = f"This server does not offer `{name}` with that value. Leave it out."
                raise ApiError(400, message, "unsupported_parameter", name)
        return body

    @property
    def alternatives(self) -> int | None:
        """The likeliest tokens to list beside each log-probability, or None to give none."""
        return None

    @abstractmethod
    def requests(self, model: ServedModel) -> Asked:
        """What the body asks of a model."""

    def _request(self, model: ServedModel, prompt: str | list[int] | Conversation) -> Request:
        """A reply is greedy and goes on until the model stops, unless the body says otherwise."""
        limit = self.max_output_tokens or self.max_completion_tokens or self.max_tokens
        given = self.model_dump(include=_SAMPLING, exclude_none=True) | {
            "max_new_tokens": limit or model.max_length,
            "top_p": self.top_p or 1,
            "top_k": 1 if self.top_p == 0 else max(0, self.top_k or 0),
            "seed": None if self.seed is None else self.seed % 2**63,
        }
        _require_tokens(list(self.logit_bias or ()), model, "logit_bias")
        return replace(
            Request.of(model.chat, prompt, ReplyOptions.parse(given), model.max_length),
            until=[self.stop] if isinstance(self.stop, str) else self.stop or [],
            logprobs=self.alternatives,
            logit_bias=self.logit_bias or {},
        )


class TextBody(Body):
    """A request to `/v1/completions`."""

    prompt_field = "prompt"
    not_offered = _NOT_OFFERED | {"response_format": ({"type": "text"},)}

    prompt: str | _Ids | Annotated[list[str | _Ids], Field(min_length=1, max_length=_MOST_CHOICES)]
    logprobs: Alternatives | bool | None = None

    @property
    def alternatives(self) -> int | None:
        return None if self.logprobs is None or self.logprobs is False else int(self.logprobs)

    def requests(self, model: ServedModel) -> Asked:
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        listed: list[Any] = [self.prompt] if is_one else list(self.prompt)
        for prompt in listed:
            _require_tokens(prompt if isinstance(prompt, list) else [], model, "prompt")
        return Asked([self._request(model, prompt) for prompt in listed])


class _NamedTool(BaseModel):
    type: Literal["function"]
    function: Json


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json = {}

    @property
    def wanted(self) -> Json | None:
        """The schema that the content must fit."""
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if not isinstance(schema := self.json_schema.get("schema"), dict):
            message = "The format `json_schema` needs a `schema`, which is a JSON object."
            raise ApiError(400, message, param="response_format")
        return schema


class ChatBody(Body):
    """A request to `/v1/chat/completions`."""

    prompt_field = "messages"

    messages: list[Json] = Field(min_length=1)
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedTool | None = None
    parallel_tool_calls: bool | None = None
    response_format: _Format | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs or (0 if self.logprobs else None)

    def requests(self, model: ServedModel) -> Asked:
        chat = self._conversation(model)
        schema = self.response_format.wanted if self.response_format else None
        forced, may_answer = self._forced_tools(chat), False
        if schema is not None and self.tools and chat.tools and not forced:
            forced, may_answer = (*chat.tools, structure.answer_tool(schema)), True
            chat = replace(chat, tools=forced)
        is_one = self.parallel_tool_calls is False or isinstance(self.tool_choice, _NamedTool)
        if forced:
            schema = structure.schema_of_calls(forced, may_be_several=not is_one)
        request = self._request(model, _for_template(chat, forced, model))
        if schema is not None:
            param = "tools" if forced else "response_format"
            request = self._kept_to(schema, request, model, param)

        def new_reader() -> Reader:
            stream = model.chat.parser.stream(request.ids, chat.tools if schema is None else ())
            return ForcedCalls(stream, may_answer) if forced else stream

        return Asked([request], new_reader, most_calls=1 if is_one else None)

    @property
    def _continues(self) -> bool:
        """Whether the reply continues the last message. Mistral's clients say so by `prefix`."""
        return bool(self.continue_final_message or self.messages[-1].get("prefix"))

    def _conversation(self, model: ServedModel) -> Conversation:
        if any(tool.get("type", "function") != "function" for tool in self.tools or ()):
            raise ApiError(400, "Only tools of the type `function` are offered.", param="tools")
        chat = prompts.conversation(
            self.messages,
            model.prompting,
            () if self.tool_choice == "none" else self.tools,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
        )
        chat = prompts.with_pictures(chat, model.chat, folder=None)  # a client may name no file
        if not self._continues:
            return replace(chat, may_be_prefilled=False)  # as in OpenAI's API, a new turn follows
        if not chat.is_prefilled:
            message = "Only a last assistant message with no tool calls can be continued."
            raise ApiError(400, message, param="continue_final_message")
        return chat

    def _forced_tools(self, chat: Conversation) -> tuple[Json, ...]:
        """The tools of which the reply must call one, if `tool_choice` says so."""
        if isinstance(choice := self.tool_choice, _NamedTool):
            name = choice.function.get("name")
            tools = [one for one in chat.tools if one["function"]["name"] == name]
        elif choice == "required":
            tools = list(chat.tools)
        else:
            return ()
        if not tools:
            raise ApiError(400, "`tools` lacks what `tool_choice` asks for.", param="tool_choice")
        return tuple(tools)

    def _kept_to(self, schema: Json, request: Request, model: ServedModel, param: str) -> Request:
        if self._continues:
            message = (
                "A message that is continued cannot be kept to a schema. Leave one of them out."
            )
            raise ApiError(400, message, param="continue_final_message")
        try:
            grammar = for_schema(schema, model.chat, request.ids, model.prompting.reasons)
            return replace(request, grammar=grammar)
        except ConfigError as error:
            raise ApiError(400, f"{error.problem} {error.remedy}", param=param) from None


def _for_template(chat: Conversation, forced: tuple[Json, ...], model: ServedModel) -> Conversation:
    """The chat as it is, unless it has tools that the model's template cannot write."""
    has_tools = chat.tools or any(turn.calls for turn in chat.messages)
    if not has_tools or structure.lists_tools(model.chat):
        return chat
    if chat.tools and not forced:
        message = (
            f"The chat template of {model.name} has no tools, so the model cannot choose whether "
            'to call one. Set `tool_choice` to "required", to a function or to "none".'
        )
        raise ApiError(400, message, param="tool_choice")
    return structure.with_tools_as_text(replace(chat, tools=forced), model.chat)


def _require_tokens(ids: list[int], model: ServedModel, param: str) -> None:
    """A negative id would be taken for part of an image, and a large one has no embedding."""
    rows = model.chat.tokenizer.rows
    if ids and not 0 <= min(ids) <= max(ids) < rows:
        message = f"{param}: the token ids of {model.name} go from 0 to {rows - 1:,}."
        raise ApiError(400, message, param=param)
