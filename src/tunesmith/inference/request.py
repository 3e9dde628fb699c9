"""The Request: a prompt's tokens, and all that decides how its reply is written."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from tunesmith.config import ReplyOptions
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.parsing import Parser
from tunesmith.data.formats.content import BrokenRowError, Conversation, Json
from tunesmith.errors import DataError
from tunesmith.inference.grammar import Grammar
from tunesmith.ops.sequence import images_in

_LOWEST_TEMPERATURE = 1e-6  # below it sampling is greedy in all but name, and logits overflow


class ContextError(DataError):
    """A prompt leaves no room for a reply."""


@dataclass(frozen=True, slots=True)
class Request:
    """A prompt's tokens, and how to write its reply."""

    ids: list[int]
    stops: list[int]
    options: ReplyOptions
    until: Sequence[str] = ()  # the reply also ends after any of these texts
    grammar: Grammar | None = None  # the only replies that are allowed
    images: Sequence[object] = ()  # the pictures that `ids` refer to, kept alive here
    is_spaced: bool = False  # a first space is the template's, and no part of the reply
    logprobs: int | None = None  # give each token's log-probability, with so many alternatives
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # by token id
    parser: Parser | None = None  # for a turn of a chat
    tools: Sequence[Json] | None = None  # which give a call's arguments their types
    opening: str = ""  # of the reasoning, if the prompt has it; the reply's text repeats it

    @property
    def image_tokens(self) -> int:
        """The tokens of the prompt's largest image, or 0 if there is none."""
        return max((stop - start for _, start, stop in images_in(self.ids)), default=0)

    @classmethod
    def of(
        cls,
        chat: ChatFormat,
        prompt: str | list[int] | Conversation,
        options: ReplyOptions,
        context: int | None,
    ) -> Self:
        """The request for a chat's next turn, or for text to be continued, within `context`."""
        if isinstance(prompt, Conversation) and options.chat_template_kwargs:
            given = json.loads(options.chat_template_kwargs)
            prompt = replace(prompt, chat_template_kwargs=prompt.chat_template_kwargs | given)
        ids = prompt_ids(chat, prompt, context)
        if context and options.max_new_tokens > context - len(ids):
            options = options.model_copy(update={"max_new_tokens": context - len(ids)})
        if not isinstance(prompt, Conversation):
            return cls(ids, chat.declared_stops, options)
        return cls(
            ids,
            chat.stop_ids,
            options,
            images=prompt.images,
            is_spaced=chat.spaces_answers and not prompt.is_prefilled,
            parser=chat.parser,
            tools=prompt.tools or None,
            opening="" if prompt.is_prefilled else chat.parser.opening_in(ids),
        )


def prompt_ids(
    chat: ChatFormat, prompt: str | list[int] | Conversation, context: int | None
) -> list[int]:
    """A prompt's ids. Messages go through the chat template, and text or ids stay as they are."""
    tokenizer = chat.tokenizer
    if isinstance(prompt, list):
        ids = prompt
    elif isinstance(prompt, str):
        ids = [*tokenizer.start_ids, *tokenizer.encode(tokenizer.escape(prompt))]
    else:
        try:
            ids = chat.ids_to_answer(prompt)
        except BrokenRowError as error:
            remedy = "Change its turns" + ", or the template's arguments" * bool(
                prompt.chat_template_kwargs
            )
            raise DataError(f"The prompt cannot be used: {error}.", f"{remedy}.") from None
    if context and len(ids) >= context:
        raise ContextError(
            f"The prompt has {len(ids):,} tokens, and the model has room for {context:,} in all.",
            "Shorten it, or in a chat, start again with /clear.",
        )
    return ids or [tokenizer.end_id]


def is_greedy(options: ReplyOptions) -> bool:
    return options.temperature < _LOWEST_TEMPERATURE
