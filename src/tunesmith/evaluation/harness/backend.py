"""lm-eval's model interface, for a model that tunesmith evaluates."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from lm_eval import utils
from lm_eval.api.model import TemplateLM

from tunesmith.config import ReplyOptions
from tunesmith.evaluation.measure import EvaluatedModel
from tunesmith.inference.batched import write_all
from tunesmith.inference.generate import Request
from tunesmith.inference.logprobs import score
from tunesmith.ops.sequence import TokenSequence

# The defaults of lm-eval's own `hf` back end.
_CONTEXT, _NEW_TOKENS = 2048, 256


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """An lm-eval model. Prompts are plain text with no chat template, as in published scores."""

    def __init__(self, model: EvaluatedModel) -> None:
        super().__init__()
        self._engine, self._chat, self._between = model.engine, model.chat, model.between
        self._context = model.context or _CONTEXT

    @property
    def eot_token_id(self) -> int:
        """The end-of-text token's id."""
        return self._chat.tokenizer.end_id

    @property
    def prefix_token_id(self) -> int:
        """The token that stands in for an empty context: BOS if there is one, or else EOS."""
        tokenizer = self._chat.tokenizer
        return tokenizer.control.get(tokenizer.named.get("bos_token", ""), tokenizer.end_id)

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        """The token ids of `string`, in which the spelling of a special token stays text."""
        tokenizer = self._chat.tokenizer
        start = [] if add_special_tokens is False else tokenizer.start_ids
        return [*start, *tokenizer.encode(tokenizer.escape(string))]

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> Any:
        """Each continuation's log-probability, and whether greedy decoding would produce it."""
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._score([(context, continuation) for _, context, continuation in requests])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        """The log-probability of each whole document, summed over context-sized windows."""
        documents = [list(self._windows(request.args[0])) for request in requests]
        scores = iter(self._score([window for windows in documents for window in windows]))
        return [sum(next(scores)[0] for _ in windows) for windows in documents]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        """The generated text for each request, cut at its first stop string."""
        jobs, texts = [self._generation_request(*request.args) for request in requests], []
        replies = write_all(self._engine, self._chat.tokenizer, jobs, self._between)
        for job, text in zip(jobs, map(str, replies), strict=True):
            for end in job.until:
                text = text.partition(end)[0]
            for control in self._chat.tokenizer.control:
                text = text.replace(control, "")
            texts.append(text)
        return texts

    def _score(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """Score (context, continuation) pairs, truncating from the left.

        One token more than the context length fits, since the last is only a label.
        """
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

    def _generation_request(self, prompt: str, gen_kwargs: dict[str, Any]) -> Request:
        asked = gen_kwargs.get("max_gen_toks") or gen_kwargs.get("max_new_tokens") or _NEW_TOKENS
        new = asked if asked < self._context else self._context // 2
        values = {"max_new_tokens": new}
        if gen_kwargs.get("do_sample"):
            values |= {
                "temperature": gen_kwargs.get("temperature", 1.0),
                "top_p": gen_kwargs.get("top_p"),
            }
        until = gen_kwargs.get("until") or []
        ids = self.tok_encode(prompt)[new - self._context :] or [self.prefix_token_id]
        ends = [until] if isinstance(until, str) else [end for end in until if end]
        return Request(ids, self._chat.declared_stops, ReplyOptions.parse(values), ends)
