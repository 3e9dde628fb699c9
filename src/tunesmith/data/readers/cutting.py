"""Cutting long text where it does not change the tokens."""

import re
from collections.abc import Iterable, Iterator

from tunesmith.data.secrets.scanner import safe_cut

PASSAGE = 2**17  # characters encoded at once; `tokenizers` needs about 100 bytes for each

# No usual pre-tokenizer or merge reaches across these: a lone line end between a mark and a
# letter, or failing that, the end of a word. Text with neither is cut where it must be.
_CUTS = (re.compile(r"(?<=\S\n)(?=[^\W\d_])"), re.compile(r"(?<=[^\W_])(?=[ \n\u3002\uff0c])"))


def passages(blocks: Iterable[str]) -> Iterator[str]:
    """Yield a text in stretches of up to twice `PASSAGE` characters, and then the rest."""
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > 2 * PASSAGE:
            window = (start + PASSAGE, start + 2 * PASSAGE)
            found = filter(None, (cut.search(text, *window) for cut in _CUTS))
            end = safe_cut(text, start, next((match.start() for match in found), window[0]))
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text
