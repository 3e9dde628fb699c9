"""Tokenising template-free text, whose author marked the segments that are trained."""

from collections.abc import Sequence

import numpy as np

from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.tokenize.examples import Encoded, PromptTooLongError
from tunesmith.ops.sequence import TokenSequence


def encode_segments(
    segments: Sequence[tuple[str, bool]], chat: ChatFormat, max_length: int
) -> Encoded:
    """One sequence of all the segments, with one start token and one end token.

    No template is applied, so the control tokens that the text spells are real ones.
    """
    tokenizer = chat.tokenizer
    ids: list[int] = []
    trained: list[bool] = []
    for text, is_trained in segments:
        own = tokenizer.encode(text, continuing=bool(ids))
        ids += own
        trained += [is_trained] * len(own)
    if ids[:1] != tokenizer.start_ids:
        ids, trained = tokenizer.start_ids + ids, [False] * len(tokenizer.start_ids) + trained
    ending = "".join(text for text, _ in segments).rstrip()
    if segments[-1][1] and not ending.endswith(tuple(tokenizer.control)):
        ids, trained = [*ids, tokenizer.end_id], [*trained, True]
    mask = np.array([False, *trained[1:]])  # nothing comes before the first token to predict it
    if not mask[:max_length].any():
        raise PromptTooLongError(int(mask.argmax()), len(ids), max_length)
    sequence = TokenSequence(np.array(ids[:max_length], np.int32), mask[:max_length])
    return Encoded([(sequence,)], cut=len(ids) > max_length)
