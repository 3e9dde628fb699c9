"""A tunesmith model, as lm-eval wants to call one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from lm_eval import utils
from lm_eval.api.model import TemplateLM

from tunesmith.config import ReplyOptions
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.inference.batched import Request, write_all
from tunesmith.inference.engine import Engine
from tunesmith.inference.logprobs import score
from tunesmith.ops.sequence import TokenSequence

# As lm-eval's own back end has them.
_CONTEXT, _NEW_TOKENS = 2048, 256


class Backend(TemplateLM):  # type: ignore[misc]
    """Prompts are plain text, without the chat template, as published scores have them."""

    def __init__(
        self, engine: Engine, chat: ChatFormat, context: int | None, between: Callable[[], None]
    ) -> None:
        super().__init__()
        self._engine, self._chat, self._between = engine, chat, between
        self._context = context or _CONTEXT

    @property
    def eot_token_id(self) -> int:
        return self._chat.tokenizer.end_id

    @property
    def prefix_token_id(self) -> int:
        tokenizer = self._chat.tokenizer
        return tokenizer.control.get(tokenizer.named.get("bos_token", ""), tokenizer.end_id)

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        tokenizer = self._chat.tokenizer
        start = [] if add_special_tokens is False else tokenizer.start_ids
        return [*start, *tokenizer.encode(tokenizer.escape(string))]

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> Any:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._score([(context, continuation) for _, context, continuation in requests])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        documents = [list(self._windows(request.args[0])) for request in requests]
        scores = iter(self._score([window for windows in documents for window in windows]))
        return [sum(next(scores)[0] for _ in windows) for windows in documents]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        jobs, texts = [self._job(*request.args) for request in requests], []
        replies = write_all(self._engine, self._chat.tokenizer, jobs, self._between)
        for job, text in zip(jobs, map(str, replies), strict=True):
            for end in job.until:
                text = text.partition(end)[0]
            for control in self._chat.tokenizer.control:
                text = text.replace(control, "")
            texts.append(text)
        return texts

    def _score(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """What does not fit is cut from the left. The last token needs no position."""
        sequences = []
        for context, continuation in pairs:
            ids = np.array((context + continuation)[-self._context - 1 :], np.int32)
            first = max(1, len(ids) - len(continuation))
            sequences.append(TokenSequence(ids, np.arange(len(ids)) >= first))
        return score(self._engine, sequences, self._between)

    def _windows(self, text: str) -> Iterator[tuple[list[int], list[int]]]:
        ids = self.tok_encode(text, add_special_tokens=False)
        windows = utils.get_rolling_token_windows(ids, self.prefix_token_id, self._context, 1)
        return map(utils.make_disjoint_window, windows)

    def _job(self, prompt: str, wishes: dict[str, Any]) -> Request:
        asked = wishes.get("max_gen_toks") or wishes.get("max_new_tokens") or _NEW_TOKENS
        new = asked if asked < self._context else self._context // 2
        values = {"max_new_tokens": new}
        if wishes.get("do_sample"):
            values |= {"temperature": wishes.get("temperature", 1.0), "top_p": wishes.get("top_p")}
        until = wishes.get("until") or []
        ids = self.tok_encode(prompt)[new - self._context :] or [self.prefix_token_id]
        ends = [until] if isinstance(until, str) else [end for end in until if end]
        return Request(ids, self._chat.declared_stops, ReplyOptions.parse(values), ends)
