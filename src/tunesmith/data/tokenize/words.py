"""A word cache in front of the tokenizer: a word that was seen before costs one look-up.

`tokenizers` spends most of its time on splitting and on offsets, which no cache of its own saves.
A word begins at a space, or at a stop or a bracket after a letter. Words stand alone if no token
reaches from one into the next, which the vocabulary shows, and if no rule looks across, which a
probe shows.
"""

import re
from collections.abc import Callable
from itertools import chain

import tokenizers

EncodeAll = Callable[[list[str], bool], list[list[int]]]  # texts, and whether they go on others

_MOST_WORDS, _MOST_CHARACTERS = 2**18, 2**22
_MARKS = ".,:()[=\n"
# As byte-level and SentencePiece tokens spell a space and a line end.
_MAY_SPAN = re.compile(f"[^Ġ▁ ][Ġ▁ ]|[A-Za-z][Ċ{re.escape(_MARKS)}]")
_AROUND = "a @ b@c @\n @"  # each kind of added token
_PROBE = "It's 1 2 , a's  ( b ) 'll c. \n\n d\t e \u0301f 1,000 . 5 \xa0 g 你 好 。 🙂 ! h  "
_PROBE += "i.j(k),l:m[n=o\n\n p\nq.\n"


class Words:
    """Encodes text word by word, or whole if the tokenizer would then give other ids."""

    def __init__(self, backend: tokenizers.Tokenizer, encode_all: EncodeAll) -> None:
        self._encode_all = encode_all
        self._known: dict[str, tuple[int, ...]] = {}  # tuples, which the collector skips
        self._characters = 0
        self._word: re.Pattern[str] | None = _find_words(backend)
        added = backend.get_added_tokens_decoder().values()
        kinds = {(t.special, t.lstrip, t.rstrip, t.single_word, t.normalized): t for t in added}
        probes = [_PROBE, *(_AROUND.replace("@", token.content) for token in kinds.values())]
        if [self.encode(probe, False) for probe in probes] != encode_all(probes, False):
            self._word = None

    def encode(self, text: str, continuing: bool) -> list[int]:
        first, *words = self._word.findall(text) if self._word and text else [text]
        (ids,) = self._encode_all([first], continuing)
        if len(self._known) > _MOST_WORDS or self._characters > _MOST_CHARACTERS:
            self._known, self._characters = {}, 0
        if new := set(words).difference(self._known):
            found = self._encode_all(list(new), True)
            self._known.update(zip(new, map(tuple, found), strict=True))
            self._characters += sum(map(len, new))
        ids += chain.from_iterable(map(self._known.__getitem__, words))
        return ids


def _find_words(backend: tokenizers.Tokenizer) -> re.Pattern[str]:
    """Return a pattern for words that never splits inside a token, such as Gemma's `> </`."""
    spanning = [[id_] for token, id_ in backend.get_vocab().items() if _MAY_SPAN.search(token)]
    texts = backend.decode_batch(spanning, skip_special_tokens=False)
    joined = "".join({char for text in texts for char in re.findall(r"(\S) ", text)})
    joined = re.escape(joined) + "\x80-\U0010ffff" * (
        "\ufffd" in joined
    )  # a character's last bytes
    bound = {char for text in texts for char in re.findall("(?s)(?<=[A-Za-z]).", text)}
    marks = re.escape("".join(mark for mark in _MARKS if mark not in bound))
    inner = [
        f"[^ {marks}]+",
        rf"(?<=[\s{joined}]) +",
        f"(?<![A-Za-z])[{marks}]" if marks else "(?!)",
    ]
    return re.compile(f"(?s).(?:{'|'.join(inner)})*+")
