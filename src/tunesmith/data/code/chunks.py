"""From a source file to examples. Each starts with the file's path, and ends at a line's end."""

import zlib
from collections.abc import Iterator

import numpy as np

from tunesmith.data.code import languages
from tunesmith.data.formats.content import Code, SkippedRowError
from tunesmith.data.tokenize.examples import Example
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.ops.sequence import TokenSequence

_FILL_TOKENS = 4  # fill-in-the-middle's three marks, and the end of the middle


def encode_code(
    code: Code, tokenizer: Tokenizer, max_length: int, fill_share: float
) -> list[Example]:
    head = tokenizer.encode(tokenizer.escape(languages.heading(code.path)))
    body = tokenizer.encode(tokenizer.escape(code.text), continuing=True)
    marks = tokenizer.fill_marks if fill_share else None
    start = tokenizer.start_ids
    needed = len(start) + len(head) + (_FILL_TOKENS if marks else 1)
    if needed >= max_length:
        raise SkippedRowError(f"its path alone fills --max-length {max_length}")
    pieces = list(_pieces(body, max_length - needed, tokenizer))
    examples: list[Example] = []
    for number, piece in enumerate(pieces, 1):
        lead, end = [*start, *head], [tokenizer.end_id] * (number == len(pieces))
        # Seeded by the piece's content, so that the same tree gives the same tokens.
        draw = np.random.RandomState(zlib.crc32(np.array(piece, "<i4").tobytes()))
        if marks and draw.random_sample() < fill_share:
            first, last = sorted(draw.randint(0, len(piece) + 1, 2).tolist())
            before, after, middle, done = marks
            lead = [*start, before, *head]
            piece, end = [*piece[:first], after, *piece[last:], middle, *piece[first:last]], [done]
        ids = np.array([*lead, *piece, *end], np.int32)
        examples.append((TokenSequence(ids, np.arange(len(ids)) >= len(lead)),))
    return examples


def keeps_white_space(text: str, tokenizer: Tokenizer) -> bool:
    """Return whether white space survives. Some tokenizers fold spaces, or lack a tab or a CR."""
    sample = text[:4096]
    back = tokenizer.decode(tokenizer.encode(tokenizer.escape(f"a{sample}a"), continuing=True))
    return [c for c in back if c.isspace()] == [c for c in sample if c.isspace()]


def _pieces(ids: list[int], room: int, tokenizer: Tokenizer) -> Iterator[list[int]]:
    while len(ids) > room:
        ends = range(room, room // 2, -1)
        cut = next((end for end in ends if "\n" in tokenizer.decode([ids[end - 1]])), room)
        yield ids[:cut]
        ids = ids[cut:]
    yield ids
