"""Writing a reply, with the prompt that training used."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import transformers

from tunesmith.backends.devices import Compute
from tunesmith.config import ReplyOptions
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats.content import BrokenRowError, Conversation
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.errors import DataError, ModelError
from tunesmith.inference.choices import Choices, Choosing
from tunesmith.models.build import quietly
from tunesmith.ops.sequence import images_in

OnText = Callable[[str], object]

_LOWEST_TEMPERATURE = 1e-6  # below it sampling is greedy in all but name, and logits overflow


class ContextError(DataError):
    """A prompt leaves no room for a reply."""


class Reply(str):
    """The text, which also knows whether the model ended its own turn."""

    stopped: bool
    ids: tuple[int, ...]  # as they were drawn, with the stop token
    probability: float | None  # of a reply that was kept to some labels

    def __new__(
        cls,
        text: str,
        stopped: bool = False,
        ids: Sequence[int] = (),
        probability: float | None = None,
    ) -> Self:
        reply = super().__new__(cls, text)
        reply.stopped, reply.ids, reply.probability = stopped, tuple(ids), probability
        return reply

    @property
    def text(self) -> str:
        return str(self)


@dataclass(frozen=True, slots=True)
class Request:
    """A prompt's tokens, and how to write its reply."""

    ids: list[int]
    stops: list[int]
    options: ReplyOptions
    until: Sequence[str] = ()  # it also ends once it has written one of these
    choices: Choices | None = None  # the only replies that it may give
    images: Sequence[object] = ()  # the pictures that `ids` refer to, which it keeps alive
    is_spaced: bool = False  # a first space is the template's, and no part of the reply

    @property
    def image_tokens(self) -> int:
        """The tokens of its largest image, or 0 if it has none."""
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
    """Messages go through the template, and text is there to be continued."""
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


@torch.no_grad()
def write(model: Any, compute: Compute, text: "ReplyStream") -> Reply:
    """Write one reply with transformers' own `generate`, which works for every model."""
    request, options = text.request, text.request.options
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

    def kept_to_the_choices(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        assert text.choosing
        only = torch.full_like(logits, -torch.inf)
        only[0, text.choosing.step(logits[0].cpu())] = 0
        return only

    inputs = torch.tensor([request.ids], device=compute.device)
    seeded = options.seed is not None
    accelerators = [] if compute.device.type == "cpu" else [compute.device]
    own_randomness = torch.random.fork_rng(
        accelerators, enabled=seeded, device_type=compute.device.type
    )
    with quietly(), own_randomness, compute.autocast():
        if seeded:
            torch.manual_seed(options.seed)
        model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            streamer=text,
            stopping_criteria=[lambda *_, **__: text.is_done],
            logits_processor=[kept_to_the_choices] if text.choosing else [],
        )
    return text.reply


class ReplyStream:
    """A reply as it is written. It is also a streamer for `model.generate`."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer, on_text: OnText | None = None
    ) -> None:
        self.request, self.written, self.stopped = request, "", False
        self.is_abandoned = False  # any thread may set it, to end the reply at its next token
        self.choosing = Choosing(request.choices) if request.choices else None
        self._detokenizer, self._on_text = tokenizer.detokenizer(), on_text
        self._seen_prompt, self._awaits_a_space = False, request.is_spaced
        self._ids: list[int] = []

    @property
    def reply(self) -> Reply:
        if (choosing := self.choosing) and choosing.is_decided:
            return Reply(choosing.node.texts[0], True, self._ids, choosing.probability)
        return Reply(self.written, self.stopped, self._ids)

    @property
    def is_done(self) -> bool:
        """Whether no token follows those that it has."""
        return (
            self.stopped
            or self.is_abandoned
            or len(self._ids) >= self.request.options.max_new_tokens
            or any(text in self.written for text in self.request.until)
            or bool(self.choosing and self.choosing.is_decided)
        )

    def put(self, ids: torch.Tensor) -> None:
        """Take ids from transformers, whose first call gives the prompt."""
        if self._seen_prompt:
            for id_ in ids.flatten().tolist():
                self.add(id_)
        self._seen_prompt = True

    def add(self, id_: int) -> None:
        if not self.stopped:
            self._ids.append(id_)
        self.stopped = self.stopped or id_ in self.request.stops
        if not self.stopped:
            self._append(self._detokenizer.step(id_))

    def end(self) -> None:
        self._append(self._detokenizer.flush())

    def _append(self, text: str) -> None:
        if text and self._awaits_a_space:
            text, self._awaits_a_space = text.removeprefix(" "), False
        self.written += text
        if text and self._on_text:
            self._on_text(text)
