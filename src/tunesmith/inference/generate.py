"""Writing a reply, with the prompt that training used."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import transformers

from tunesmith.config import ReplyOptions
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats.content import BrokenRowError, Conversation
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.errors import DataError
from tunesmith.hardware.devices import Compute
from tunesmith.models.build import quietly

OnText = Callable[[str], object]

_LOWEST_TEMPERATURE = 1e-6  # below it sampling is greedy in all but name, and logits overflow


class Reply(str):
    """The text, which also knows whether the model ended its own turn."""

    stopped: bool
    ids: tuple[int, ...]  # as they were drawn, with the stop token

    def __new__(cls, text: str, stopped: bool = False, ids: Sequence[int] = ()) -> Self:
        reply = super().__new__(cls, text)
        reply.stopped, reply.ids = stopped, tuple(ids)
        return reply

    @property
    def text(self) -> str:
        return str(self)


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
        raise DataError(
            f"The prompt has {len(ids):,} tokens, and the model has room for {context:,} in all.",
            "Shorten it, or in a chat, start again with /clear.",
        )
    return ids or [tokenizer.end_id]


def is_greedy(options: ReplyOptions) -> bool:
    return options.temperature < _LOWEST_TEMPERATURE


@torch.no_grad()
def write(
    model: Any,
    compute: Compute,
    tokenizer: Tokenizer,
    ids: list[int],
    stops: list[int],
    options: ReplyOptions,
    on_text: OnText | None = None,
    until: Sequence[str] = (),
) -> Reply:
    """It also ends once it has written any text of `until`."""
    sampling = {"do_sample": True, "temperature": options.temperature, "top_p": options.top_p}
    # In place of the model's own, whose penalties and sampling nobody asked for.
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=options.max_new_tokens,
        eos_token_id=stops,
        pad_token_id=stops[0],
        use_cache=True,
        **({} if is_greedy(options) else {"top_k": 0, **sampling}),
    )
    text = ReplyStream(tokenizer, stops, on_text)
    inputs = torch.tensor([ids], device=compute.device)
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
            stopping_criteria=[lambda *_, **__: text.contains_any(until)],
        )
    return text.reply


class ReplyStream:
    """Collects a reply's text up to its stop token. It is also a streamer for `model.generate`."""

    def __init__(
        self, tokenizer: Tokenizer, stops: list[int], on_text: OnText | None = None
    ) -> None:
        self.written, self.stopped = "", False
        self._detokenizer, self._stops, self._on_text = tokenizer.detokenizer(), stops, on_text
        self._seen_prompt = False
        self._ids: list[int] = []

    @property
    def reply(self) -> Reply:
        return Reply(self.written, self.stopped, self._ids)

    def put(self, ids: torch.Tensor) -> None:
        """Take ids from transformers, whose first call gives the prompt."""
        if self._seen_prompt:
            for id_ in ids.flatten().tolist():
                self.add(id_)
        self._seen_prompt = True

    def add(self, id_: int) -> None:
        if not self.stopped:
            self._ids.append(id_)
        self.stopped = self.stopped or id_ in self._stops
        if not self.stopped:
            self._append(self._detokenizer.step(id_))

    def contains_any(self, texts: Sequence[str]) -> bool:
        return any(text in self.written for text in texts)

    def end(self) -> None:
        self._append(self._detokenizer.flush())

    def _append(self, text: str) -> None:
        self.written += text
        if text and self._on_text:
            self._on_text(text)
