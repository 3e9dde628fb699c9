"""The requests of OpenAI's chat and completions API, and errors in its form."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tunesmith.config import ReplyOptions

_MOST_CHOICES = 128

# Fields that would change a reply in a way that is not offered, with the values that would not.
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
    """A refusal, with its HTTP status."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Body(BaseModel):
    """What both kinds of request have. Fields that cannot change a reply are ignored."""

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
            if body.other(name) not in (None, *harmless):
                message = f"This server does not offer `{name}` with that value. Leave it out."
                raise ApiError(400, message, "unsupported_parameter", name)
        return body

    def other(self, name: str) -> Any:
        """A field that is not one of this class's."""
        return (self.model_extra or {}).get(name)

    @property
    def stops(self) -> list[str]:
        """The texts that end a reply."""
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def options(self, max_length: int) -> ReplyOptions:
        """How to write: greedily and until the model stops, unless the request says otherwise."""
        return ReplyOptions(  # type: ignore[call-arg]
            max_new_tokens=self.max_completion_tokens or self.max_tokens or max_length,
            temperature=0 if self.top_p == 0 else self.temperature or 0,
            top_p=self.top_p or 1,
            seed=None if self.seed is None else self.seed % 2**63,
        )


class ChatBody(Body):
    """A request to `/v1/chat/completions`."""

    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None


class TextBody(Body):
    """A request to `/v1/completions`."""

    prompt: str | Annotated[list[str], Field(min_length=1, max_length=_MOST_CHOICES)]
