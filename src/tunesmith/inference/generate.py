"""Requests and replies, and writing one reply with transformers' own `generate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import transformers

from tunesmith.backends.devices import Compute
from tunesmith.config import ReplyOptions
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats.content import BrokenRowError, Conversation
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.errors import DataError, ModelError
from tunesmith.inference.prompts import OnText as OnText
from tunesmith.inference.prompts import Reply as Reply
from tunesmith.inference.sampling import Choices, Draw
from tunesmith.models.build import quietly
from tunesmith.ops.sequence import TokenSequence, images_in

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
    choices: Choices | None = None  # the only replies that are allowed
    images: Sequence[object] = ()  # the pictures that `ids` refer to, kept alive here
    is_spaced: bool = False  # a first space is the template's, and no part of the reply

    @property
    def image_tokens(self) -> int:
        """The tokens of the prompt's largest image, or 0 if there is none."""
        return max((stop - start for _, start, stop in images_in(self.ids)), default=0)

    @classmethod
    def of(
        cls,
        chat: ChatFormat,
        prompt: str | Conversation,
        options: ReplyOptions,
        context: int | None,
    ) -> Self:
        """The request for a chat's next turn, or for text to be continued, within `context`."""
        ids = prompt_ids(chat, prompt, context)
        if context and options.max_new_tokens > context - len(ids):
            options = options.model_copy(update={"max_new_tokens": context - len(ids)})
        if isinstance(prompt, str):
            return cls(ids, chat.declared_stops, options)
        return cls(ids, chat.stop_ids, options, images=prompt.images, is_spaced=chat.spaces_answers)


def prompt_ids(chat: ChatFormat, prompt: str | Conversation, context: int | None) -> list[int]:
    """A prompt's ids. Messages go through the chat template, and text is taken as it is."""
    tokenizer = chat.tokenizer
    if isinstance(prompt, str):
        ids = [*tokenizer.start_ids, *tokenizer.encode(tokenizer.escape(prompt))]
    else:
        try:
            ids = chat.prompt_ids(prompt.messages, prompt.tools)
        except BrokenRowError as error:
            raise DataError(f"The prompt cannot be used: {error}.", "Change its turns.") from None
    if context and len(ids) >= context:
        raise ContextError(
            f"The prompt has {len(ids):,} tokens, and the model has room for {context:,} in all.",
            "Shorten it, or in a chat, start again with /clear.",
        )
    return ids or [tokenizer.end_id]


def is_greedy(options: ReplyOptions) -> bool:
    return options.temperature < _LOWEST_TEMPERATURE


class ReplyStream:
    """A reply as it is written, token by token. Its draws depend on its own seed alone."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer, on_text: OnText | None = None
    ) -> None:
        self.request, self.max_new_tokens = request, request.options.max_new_tokens
        ids = np.array(request.ids, np.int32)
        self.prompt = TokenSequence(ids, np.zeros(len(ids), bool))
        self.ids: list[int] = []
        self.choices = request.choices  # those that are still open
        self.has_ended = self.stopped = False
        self.is_abandoned = False  # any thread may set it, to end the reply at its next token
        self._text, self._probability, self._awaits_a_space = "", 1.0, request.is_spaced
        self._detokenizer, self._on_text = tokenizer.detokenizer(), on_text
        self._random = np.random.default_rng(request.options.seed)

    @property
    def reply(self) -> Reply:
        if self.choices and self.choices.is_decided:
            return Reply(self.choices.texts[0], True, self.ids, self._probability)
        return Reply(self._text, self.stopped, self.ids)

    def draw(self) -> Draw | None:
        """How the next token is sampled, or None to take the likeliest."""
        options = self.request.options
        if is_greedy(options):
            return None
        return Draw(options.temperature, options.top_p, self._random.random())

    def choose(self, logits: torch.Tensor) -> int:
        """Return the likeliest token that leads to one of the open choices, and narrow them."""
        assert self.choices
        token, probability = self.choices.likeliest(logits)
        self.choices = self.choices.following[token]
        self._probability *= probability
        return token

    def add(self, id_: int) -> None:
        """Take the next token, and end the reply if no other may follow."""
        self.ids.append(id_)
        self.stopped = id_ in self.request.stops
        if not self.stopped:
            self._append(self._detokenizer.step(id_))
        self.has_ended = (
            self.stopped
            or self.is_abandoned
            or len(self.ids) >= self.max_new_tokens
            or any(text in self._text for text in self.request.until)
            or bool(self.choices and self.choices.is_decided)
        )
        if self.has_ended:
            self._append(self._detokenizer.flush())

    def _append(self, text: str) -> None:
        if text and self._awaits_a_space:
            text, self._awaits_a_space = text.removeprefix(" "), False
        self._text += text
        if text and self._on_text:
            self._on_text(text)


@torch.no_grad()
def write(model: Any, compute: Compute, stream: ReplyStream) -> Reply:
    """Write one reply with transformers' own `generate`, which works for every model."""
    request, options = stream.request, stream.request.options
    if request.image_tokens:
        raise ModelError(
            "Images need batched generation, which this model does not have here.",
            "Try another --device or --precision.",
        )
    sampling = {"do_sample": True, "temperature": options.temperature, "top_p": options.top_p}
    # In place of the model's own, whose penalties and sampling nobody asked for.
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=options.max_new_tokens,
        eos_token_id=request.stops,
        pad_token_id=request.stops[0],
        use_cache=True,
        **({} if is_greedy(options) else {"top_k": 0, **sampling}),
    )

    def keep_to_the_choices(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        only = torch.full_like(logits, -torch.inf)
        only[0, stream.choose(logits[0].cpu())] = 0
        return only

    def take_last_token(ids: torch.Tensor, *_: object, **__: object) -> bool:
        if not stream.has_ended:
            stream.add(int(ids[0, -1]))
        return stream.has_ended

    inputs = torch.tensor([request.ids], device=compute.device)
    seeded = options.seed is not None
    accelerators = [] if compute.backend.is_host else [compute.device]
    own_randomness = torch.random.fork_rng(
        accelerators, enabled=seeded, device_type=compute.device.type
    )
    with quietly(), own_randomness, compute.autocast():
        if seeded:
            torch.manual_seed(options.seed)
        model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            stopping_criteria=[take_last_token],
            logits_processor=[keep_to_the_choices] if stream.choices else [],
        )
    return stream.reply
