"""Incremental decoding: token ids to text, one at a time and in whole characters."""

from collections.abc import Sequence

import tokenizers
from tokenizers.decoders import DecodeStream


class Detokenizer:
    """A `DecodeStream` that also takes invalid UTF-8, which a model is free to write."""

    def __init__(self, backend: tokenizers.Tokenizer, context: Sequence[int] = ()) -> None:
        """`context` is decoded in front and not returned, so that a leading space is kept."""
        self._backend, self._context = backend, list(context)
        self._stream = DecodeStream(self._context)
        self._pending: list[int] = []

    def step(self, id_: int) -> str:
        """Return the text that this token completes, which may be none."""
        self._pending.append(id_)
        try:
            text: str | None = self._stream.step(self._backend, id_)
        except Exception:  # the bare class: a stray byte has spoiled the characters before it
            return self.flush()
        if text is not None:
            self._pending = []
        return text or ""

    def flush(self) -> str:
        """Return the bytes that never made a character, as U+FFFD, and start afresh."""
        before, text = self._backend.decode_batch(
            [self._context, self._context + self._pending], skip_special_tokens=False
        )
        self._stream, self._pending = DecodeStream(self._context), []
        return str(text[len(before) :])
