"""Finding the passage that a question is about, by the words that they share."""

import math
from collections import defaultdict
from collections.abc import Sequence

from tunesmith.config import DataOptions
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.readers.json_files import parsed
from tunesmith.data.readers.records import Notice
from tunesmith.data.replies import words_of
from tunesmith.data.secrets.removal import scrubbed
from tunesmith.data.sources.find import require_sources
from tunesmith.errors import DataError

_STEM = 6  # letters that count, which joins most forms of a word in any language


class Index:
    """Ranks texts by the inverse document frequency of a query's words that each one has."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._size = len(texts)
        self._texts_with: dict[str, list[int]] = {}
        for number, text in enumerate(texts):
            for term in _terms(text):
                self._texts_with.setdefault(term, []).append(number)

    def best(self, query: str) -> int:
        """The number of the text that suits `query` best, or the first if none shares a word."""
        scores: dict[int, float] = defaultdict(float)
        for numbers in filter(None, map(self._texts_with.get, _terms(query))):
            weight = math.log(1 + self._size / len(numbers))
            for number in numbers:
                scores[number] += weight
        return max(sorted(scores), key=scores.__getitem__, default=0)


def read_passages(files: list[str] | None, keep_secrets: bool = False) -> list[str]:
    """The `text` of each row in the files."""
    options, texts = DataOptions.parse({"keep_secrets": keep_secrets}), []
    for source in require_sources(files, options) if files else ():
        for record in scrubbed(source.read(RowFormats(options).hints), source.name, options):
            if isinstance(record, Notice):
                continue
            row = parsed(record.value)
            if not isinstance(text := row.get("text") if isinstance(row, dict) else None, str):
                raise DataError(
                    f"{source.name}, row {record.row}: it is not a passage.",
                    'Give --passages rows such as {"text": "One paragraph."}.',
                )
            texts.append(text)
    return texts


def _terms(text: str) -> list[str]:
    return list(dict.fromkeys(word[:_STEM] for word in words_of(text)))
