"""Which task a dataset is, judged by its answers: the metric that suits it, and its facts."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from tunesmith.data import replies
from tunesmith.data.batching.ordering import Subset, class_sizes
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats import media
from tunesmith.data.references import Reference, References
from tunesmith.data.store import TokenStore

_EXAMINED = 200
_NEARLY_ALL, _MOST = 0.9, 0.8
_CALLS_SHARE = 0.3  # the other rows teach when not to call
_FEWEST_IN_A_CLASS = 3
_IMAGES_TO_A_REQUEST = 3  # at least, in transcription
_SHORT_ANSWER_WORDS, _SHORT_QUESTION_WORDS = 5, 30
_LABEL_TOKENS = 20  # on average, at most. Longer answers that repeat are a chatbot's.
_ROWS_OF_A_LABEL = 8  # on average, at least. Fewer are wordings of a fact.
_LONGEST_LIST = 1000  # of facts, past which some are held out all the same
_COMMON_SHARE = 0.4  # of the answers name their subject, and the others may say "she"
_RECURRING = 3  # answers
_WORD = re.compile(r"\w+")
_MID_SENTENCE = re.compile(r"(?<=[\w,] )\w{3,}")
_NUMBER = re.compile(r"\b\d{2,}\b")


def has_labels(tokens: TokenStore) -> bool:
    """Whether the answers are classes: a few, each of which many different prompts have."""
    return tokens.has_chats and are_classes(class_sizes(tokens))


def are_classes(sizes: list[int]) -> bool:
    """The same, from the number of examples that have each answer."""
    repeated = sum(size for size in sizes if size >= _FEWEST_IN_A_CLASS)
    return len(sizes) > 1 and repeated >= _NEARLY_ALL * sum(sizes)


def default_metric(tokens: TokenStore, chat: ChatFormat) -> str:
    """The name of the built-in metric for this data."""
    if not tokens.has_chats:
        return "loss"
    rows = References(chat).sample(Subset.whole(tokens), _EXAMINED)
    if len(rows) < min(len(tokens), _EXAMINED) / 2:  # mostly documents, or answers that were cut
        return "loss"

    def share(test: Callable[[Reference], object]) -> float:
        return sum(bool(test(row)) for row in rows) / len(rows)

    if share(lambda row: row.parsed.calls) >= _CALLS_SHARE:
        return "tool_call"
    if share(lambda row: replies.as_structure(row.parsed.said) is not None) >= _NEARLY_ALL:
        return "field_f1"
    is_short = share(lambda row: _is_short(row.parsed.said)) >= _NEARLY_ALL
    has_results = share(lambda row: replies.ends_in_a_result(row.parsed.said)) >= _NEARLY_ALL
    # A fact that is stated in a sentence is right in other words too, however often it repeats.
    has_facts = (
        not is_short and share(lambda row: asks_a_fact(row.prompt, row.parsed.said)) >= _MOST
    )
    if has_labels(tokens):
        return "fact_recall" if has_facts else "exact_match"
    if has_results:
        return "final_number"
    if is_short:
        return "exact_match"
    # One request about many images is transcription, where the loss can fall as replies get worse.
    has_images = share(lambda row: media.MARK in row.prompt) >= _NEARLY_ALL
    if has_images and len({row.prompt for row in rows}) * _IMAGES_TO_A_REQUEST <= len(rows):
        return "edit_similarity"
    return "fact_recall" if has_facts else "loss"


def is_narrow(metric: str, tokens: TokenStore) -> bool:
    """Whether the result is a classifier, an extractor or a transcriber, which need not chat."""
    if metric in ("exact_match", "macro_f1") and has_labels(tokens):
        is_short = sum(file.trained_tokens for file in tokens.files) <= _LABEL_TOKENS * len(tokens)
        return is_short and len(tokens) >= _ROWS_OF_A_LABEL * len(class_sizes(tokens))
    return metric in ("field_f1", "json_valid", "edit_similarity")


def asks_a_fact(prompt: str, answer: str) -> bool:
    """Whether a row is a short question whose answer cannot be read from it."""
    is_a_question = prompt.rstrip().endswith(("?", "\uff1f", "\u061f"))
    is_short = len(prompt.split()) <= _SHORT_QUESTION_WORDS and media.MARK not in prompt
    return is_a_question and is_short and bool(replies.new_terms(prompt, answer))


def lists_facts(tokens: TokenStore, chat: ChatFormat, metric: str) -> bool:
    """Whether each row asks for a fact that no other has, so that a held-out row is a lost fact."""
    if metric not in ("fact_recall", "exact_match", "final_number") or len(tokens) > _LONGEST_LIST:
        return False
    rows = References(chat).sample(Subset.whole(tokens), len(tokens))
    asked = [row for row in rows if asks_a_fact(row.prompt, row.parsed.said)]
    if metric != "fact_recall":  # a short answer may be worked out from the question's numbers
        asked = [row for row in asked if not any(map(str.isdigit, row.prompt))]
    terms = [replies.new_terms(row.prompt, row.parsed.said) for row in asked]
    counts = Counter(term for own in terms for term in own)
    unshared = [sum(counts[term] == 1 for term in own) / len(own) for own in terms]
    return sum(share >= 1 / 2 for share in unshared) > _MOST * len(rows)


@dataclass(frozen=True, slots=True)
class Subject:
    """What a dataset's answers are about, such as one person or one company.

    A lower loss cannot show that its facts are known, since learning the style lowers it too.
    """

    chat: ChatFormat
    common: frozenset[str]  # the words that many answers have, which their style alone teaches

    @classmethod
    def of(cls, tokens: TokenStore, chat: ChatFormat) -> Self | None:
        """The subject, if most answers state facts, and one name or the same facts keep coming."""
        rows = References(chat).sample(Subset.whole(tokens), _EXAMINED)
        counts = Counter(word for row in rows for word in set(_WORD.findall(row.parsed.said)))
        common = frozenset(word for word, n in counts.items() if n >= _COMMON_SHARE * len(rows))
        subject = cls(chat, common)
        facts = [subject.facts_in(row.parsed.said, row.ids) for row in rows]
        if sum(map(bool, facts)) <= len(rows) / 2:
            return None
        is_named = any(_names(row.parsed.said) & common for row in rows)
        recurring = [counts[word] >= _RECURRING for own in facts for word in own]
        return subject if is_named or sum(recurring) > _MOST * len(recurring) else None

    def facts_in(self, answer: str, prompt: list[int]) -> list[str]:
        """An answer's names and numbers that neither its prompt nor its style gives away."""
        if "```" in answer:  # the names in code are no facts
            return []
        answer, given = (
            self.chat.parser.parse_answer(answer).said,
            self.chat.tokenizer.decode(prompt),
        )
        stated = _names(answer) | set(_NUMBER.findall(answer))
        return sorted(stated - self.common - set(_WORD.findall(given)))


def _names(text: str) -> set[str]:
    return {word for word in _MID_SENTENCE.findall(text) if word[0].isupper()}


def _is_short(answer: str) -> bool:
    answer = answer.strip()
    return len(answer.split()) <= _SHORT_ANSWER_WORDS and len(answer) <= 8 * _SHORT_ANSWER_WORDS
