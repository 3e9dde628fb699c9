"""Data that teaches facts. A lower loss cannot show that they are known, as style lowers it too."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Self

from tunesmith.data import replies
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.references import References
from tunesmith.data.store import TokenStore
from tunesmith.setup.task import asks_a_fact

_EXAMINED = 200
_LONGEST_LIST = 1000  # of facts, past which some are held out all the same
_MOST = 0.8
_COMMON_SHARE = 0.4  # of the answers name their subject, and the others may say "she"
_RECURRING = 3  # answers
_WORD = re.compile(r"\w+")
_MID_SENTENCE = re.compile(r"(?<=[\w,] )\w{3,}")
_NUMBER = re.compile(r"\b\d{2,}\b")


def are_listed(tokens: TokenStore, chat: ChatFormat, metric: str) -> bool:
    """Whether each row asks for a fact that no other has, so that a held-out row is a lost fact."""
    if metric not in ("fact_recall", "exact_match", "final_number") or len(tokens) > _LONGEST_LIST:
        return False
    rows = References(chat).sample(Subset.whole(tokens), len(tokens))
    asked = [row for row in rows if asks_a_fact(row.prompt, row.answer)]
    if metric != "fact_recall":  # a short answer may be worked out from the question's numbers
        asked = [row for row in asked if not any(map(str.isdigit, row.prompt))]
    terms = [replies.new_terms(row.prompt, row.answer) for row in asked]
    counts = Counter(term for own in terms for term in own)
    unshared = [sum(counts[term] == 1 for term in own) / len(own) for own in terms]
    return sum(share >= 1 / 2 for share in unshared) > _MOST * len(rows)


@dataclass(frozen=True, slots=True)
class Subject:
    """What a dataset's answers are about, such as one person or one company."""

    chat: ChatFormat
    common: frozenset[str]  # the words that many answers have, which their style alone teaches

    @classmethod
    def of(cls, tokens: TokenStore, chat: ChatFormat) -> Self | None:
        """The subject, if most answers state facts, and one name or the same facts keep coming."""
        rows = References(chat).sample(Subset.whole(tokens), _EXAMINED)
        counts = Counter(word for row in rows for word in set(_WORD.findall(row.answer)))
        common = frozenset(word for word, n in counts.items() if n >= _COMMON_SHARE * len(rows))
        subject = cls(chat, common)
        facts = [subject.facts_in(row.answer, row.ids) for row in rows]
        if sum(map(bool, facts)) <= len(rows) / 2:
            return None
        is_named = any(_names(row.answer) & common for row in rows)
        recurring = [counts[word] >= _RECURRING for own in facts for word in own]
        return subject if is_named or sum(recurring) > _MOST * len(recurring) else None

    def facts_in(self, answer: str, prompt: list[int]) -> list[str]:
        """An answer's names and numbers that neither its prompt nor its style gives away."""
        if "```" in answer:  # the names in code are no facts
            return []
        answer, given = replies.final_part(answer), self.chat.tokenizer.decode(prompt)
        stated = _names(answer) | set(_NUMBER.findall(answer))
        return sorted(stated - self.common - set(_WORD.findall(given)))


def _names(text: str) -> set[str]:
    return {word for word in _MID_SENTENCE.findall(text) if word[0].isupper()}
